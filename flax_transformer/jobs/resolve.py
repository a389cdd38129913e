"""A new run, a fine-tuning and a resume each become a `Job`. Nothing later asks which it was."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.process import check_not_forked
from flax_transformer.jobs.fine_tuning import Base, fine_tuning_job
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.new import new_job, random_weights
from flax_transformer.jobs.pairs import encode_corpus
from flax_transformer.jobs.seen import sentences_after


def resolve(run: Path, record: runs.Record) -> Job:
    """The first time, this also fixes the run's architecture and tokenizer for good."""
    check_not_forked()
    request = record.request
    if record.resolved:
        return resumed_job(run, request, record.resolved)
    if request.init_from:
        job = fine_tuning_job(request, Base(request.init_from), detect())
    else:
        job = new_job(request, detect())
    runs.write_architecture(run, job.settings.saved, job.corpus.tokenizer)
    runs.write_sentences(run, sentences_after(job.corpus.split.training, job.seen_before))
    return job


def resumed_job(run: Path, request: Request, resolved: runs.Resolved) -> Job:
    if (run / runs.CONFIG).is_file():
        runs.read_config(run)
    runs.verify_architecture(run, resolved.checksums)
    if runs.has_weights(run):
        runs.load_model(run)  # training writes over it, so any damage must be named first

    tokenizer, model = runs.read_tokenizer(run), resolved.settings.model
    corpus = encode_corpus(runs.read_split(run, request, resolved), tokenizer, model.max_length)
    settings = replace(resolved.settings, data=corpus.config)
    if request.init_from:
        weights = partial(Base(request.init_from).take_weights, tokenizer, model)
    else:
        weights = partial(random_weights, settings)
    return Job(request, settings, corpus, weights)


def record_of(run: Path, job: Job) -> runs.Record:
    """All that `resolve` needs to make this job again."""
    split, checksums = job.corpus.split, runs.architecture_checksums(run)
    resolved = runs.Resolved(job.settings, runs.fingerprint(split), split.held.tolist(), checksums)
    return runs.Record(job.request, resolved)
