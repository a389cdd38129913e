"""Fine-tuning by transformers' `Seq2SeqTrainer`, on batches of like length and with fused AdamW."""

import time
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.peers.tuned import Pair, like_length_batches


class Timed(transformers.Seq2SeqTrainer):
    """Each `train` takes one step to settle in, and then whole steps for `seconds`."""

    seconds, began, tokens, speed = 0.0, 0.0, 0, 0.0
    batches: list[list[dict[str, Any]]]

    def get_train_dataloader(self) -> DataLoader:
        """A budget of tokens, as ours is. `group_by_length` can only fix the number of pairs."""
        return DataLoader(self.batches, None, shuffle=True, collate_fn=self.data_collator)  # type: ignore[arg-type]

    def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()
        if self.state.global_step <= 1:
            self.began, self.tokens = time.perf_counter(), 0
        elif (took := time.perf_counter() - self.began) >= self.seconds:
            self.speed = self.tokens / took
            raise TimeoutError
        self.tokens += int(inputs["attention_mask"].sum() + (inputs["labels"] >= 0).sum())
        return super().training_step(model, inputs, *others)


class Seq2Seq:
    def __init__(
        self,
        name: str,
        folder: str,
        pairs: list[Pair],
        model: dict[str, Any],
        recipe: dict[str, Any],
        slots: int,
        lora: int | None,
        bf16: bool,
        tuned: bool,
    ) -> None:
        """It smooths no labels, since its plain loss is the faster one."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        stock.resize_token_embeddings(model["tgt_vocab_size"], mean_resizing=False)
        stock.config.use_cache = False
        for path, module in stock.named_modules() if tuned else ():
            if isinstance(module, torch.nn.Dropout):
                module.p = model["inner_dropout"] if "Dense" in path else model["dropout"]
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = model["inner_dropout"]
        if lora:
            import peft

            updates = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=lora, target_modules="all-linear")
            stock = peft.get_peft_model(stock, updates)
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=10**6,
            optim="adamw_torch_fused",
            learning_rate=recipe["lr"] / 10,  # no time depends on it
            weight_decay=recipe["weight_decay"],
            max_grad_norm=recipe["clip_norm"],
            bf16=bf16,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        padding = transformers.DataCollatorForSeq2Seq(
            transformers.AutoTokenizer.from_pretrained(name)
        )
        self.trainer = Timed(stock, arguments, data_collator=padding)
        self.trainer.batches = [
            [{"input_ids": source, "labels": labels} for source, labels in batch]
            for batch in like_length_batches(pairs, slots, seed=0)
        ]

    def turn(self, seconds: float) -> float:
        """Real tokens a second."""
        self.trainer.seconds = seconds
        self.trainer.args.seed += 1
        with suppress(TimeoutError):
            self.trainer.train()
        return self.trainer.speed
