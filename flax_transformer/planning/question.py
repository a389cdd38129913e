"""What the user knows about a run, checked for gaps and contradictions."""

from dataclasses import dataclass

from flax_transformer.config import flag, option
from flax_transformer.devices.cards import CARDS
from flax_transformer.errors import InputError
from flax_transformer.planning.hardware import DEFAULT_EFFICIENCY, Cluster, find_gpu
from flax_transformer.planning.laws import LAWS, Law, find_law
from flax_transformer.planning.quantities import LARGEST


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
        self._check_ranges()
        self._check_contradictions()
        self._check_gaps()

    @property
    def chosen_law(self) -> Law:
        return find_law(self.law, needs_loss=bool(self.given("loss", "inference_tokens")))

    @property
    def cluster(self) -> Cluster | None:
        gpu = find_gpu(self.gpu, self.peak_tflops)
        return Cluster(gpu, self.gpus or 1, self.efficiency or DEFAULT_EFFICIENCY) if gpu else None

    def given(self, *names: str) -> list[str]:
        """The flags of those among `names` that the user gave."""
        return [flag(name) for name in names if getattr(self, name) is not None]

    def _check_ranges(self) -> None:
        for name in ("loss", "peak_tflops", "efficiency", "days"):
            value, most = getattr(self, name), 1 if name == "efficiency" else LARGEST
            if value is not None and not 1 / LARGEST <= value <= most:
                raise InputError(
                    f"{flag(name)} must be above 0 and at most {most:g}, not {value:g}"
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

    def _check_gaps(self) -> None:
        needy = self.given("gpus", "days", "efficiency", "table")
        if self.cluster is None and needy:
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
