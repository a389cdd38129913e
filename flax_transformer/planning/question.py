"""What the user knows about a run, checked for gaps and contradictions."""

from dataclasses import dataclass

from flax_transformer.config import flag, option
from flax_transformer.devices.cards import CARDS, Card
from flax_transformer.errors import InputError
from flax_transformer.planning.laws import LAWS, Run
from flax_transformer.planning.quantities import DAY, LARGEST

DEFAULT_EFFICIENCY = 0.5


@dataclass(frozen=True, kw_only=True)
class Question:
    """Each field is the option of that name; None where it was not given."""

    params: int | None = option("COUNT", "Parameters: 7B, 7e9 or 7,000,000,000.")
    tokens: int | None = option("COUNT", "Training tokens.")
    gpus: int | None = option("COUNT", "How many GPUs.")
    gpu: str | None = option("NAME", f"One of {', '.join(CARDS)}.")
    peak_tflops: float | None = option("X", "Dense bf16 peak of another GPU.")
    days: float | None = option("X", "How long training may take.")
    efficiency: float | None = option("X", "Share of the peak; 0.5 unless told.")
    law: str | None = option("NAME", f"One of {', '.join(LAWS)}.")
    inference_tokens: int | None = option("COUNT", "Be cheapest with this many tokens served.")
    loss: float | None = option("X", "Find the cheapest model with this loss.")
    table: bool | None = option("", "Optimal sizes by GPUs and days.")
    data: list[str] | None = option("SRC", "Plan `train` on this corpus, with the options below.")

    def __post_init__(self) -> None:
        self._check_values()
        self._check_contradictions()
        self._check_gaps()

    @property
    def law_name(self) -> str:
        usual = "parametric" if self.given("loss", "inference_tokens") else "chinchilla"
        return (self.law or usual).lower()

    @property
    def card(self) -> Card | None:
        """A known GPU, or any other by its peak."""
        known = CARDS.get((self.gpu or "").strip().lower())
        return known or (Card(self.gpu or "GPU", self.peak_tflops) if self.peak_tflops else None)

    @property
    def share_of_peak(self) -> float:
        return self.efficiency or DEFAULT_EFFICIENCY

    def flops_a_day(self, gpus: int) -> float:
        assert self.card
        return gpus * self.card.peak_tflops * 1e12 * self.share_of_peak * DAY

    def optimum(self, gpus: int, days: float) -> Run:
        return LAWS[self.law_name].optimum(self.flops_a_day(gpus) * days)

    def describe_gpu(self) -> str:
        assert self.card
        name, peak, _, has_bf16 = self.card
        precision = "dense bf16" if has_bf16 else "float32"
        return f"{name} at {100 * self.share_of_peak:g}% of {peak:,g} TFLOP/s ({precision})"

    def given(self, *names: str) -> list[str]:
        """The flags of those among `names` that the user gave."""
        return [flag(name) for name in names if getattr(self, name) is not None]

    def _check_values(self) -> None:
        for name in ("loss", "peak_tflops", "efficiency", "days"):
            value, most = getattr(self, name), 1 if name == "efficiency" else LARGEST
            if value is not None and not 1 / LARGEST <= value <= most:
                raise InputError(
                    f"{flag(name)} must be above 0 and at most {most:g}, not {value:g}"
                )
        if self.law_name not in LAWS:
            raise InputError(f"there is no law {self.law!r}; give --law one of: {', '.join(LAWS)}")
        if self.gpu is not None and not self.card:
            raise InputError(
                f"the GPU {self.gpu!r} is not known; give its dense bf16 peak with --peak-tflops, "
                f"or give --gpu one of: {', '.join(CARDS)}"
            )

    def _check_contradictions(self) -> None:
        sizes = ("params", "tokens")
        for name, rivals, reason in (
            ("data", (*sizes, "loss", "inference_tokens", "table"), "plans our own model"),
            ("data", ("days",), "takes its budget from --epochs, --steps or --minutes"),
            ("table", ("gpus", "days"), "covers many GPU counts and durations"),
            ("loss", sizes, "already fixes the model's size and its tokens"),
        ):
            if self.given(name) and (clashing := self.given(*rivals)):
                raise InputError(f"{flag(name)} {reason}; leave out {' and '.join(clashing)}")
        fixing = self.given("loss") or (self.given(*sizes) if self.params and self.tokens else [])
        if fixing and self.gpus and self.days:
            raise InputError(
                f"the compute is fixed twice, by {' with '.join(fixing)} and by --gpus with "
                "--days; leave out the one you want to know"
            )
        if self.peak_tflops and self.card and self.card.memory_gb:
            raise InputError(
                f"--gpu {self.gpu} has a peak of {self.card.peak_tflops:g} TFLOP/s already; "
                "give only one of --gpu, --peak-tflops"
            )
        if self.given("loss", "inference_tokens") and not LAWS[self.law_name].loss:
            raise InputError(
                f"--law {self.law} predicts no loss, which --inference-tokens and --loss need; "
                "leave --law out, or choose parametric or sardana"
            )

    def _check_gaps(self) -> None:
        needy = self.given("gpus", "days", "efficiency", "table")
        if needy and not self.card:
            raise InputError(
                f"with {' and '.join(needy)}, --gpu NAME or --peak-tflops is needed too, "
                "such as --gpu a100"
            )
        askable = ["params", "tokens", "loss", "days", "data"]
        if not self.given(*askable) and (self.inference_tokens or not self.table):
            raise InputError(
                "there is no run to plan; give --params or --tokens, a budget "
                "(--gpus N --gpu NAME --days D), or a corpus (--data SRC). "
                "For many budgets at once, use --table --gpu NAME alone"
            )
