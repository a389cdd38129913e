"""Jobs for tests, which are resolved but never run."""

from pathlib import Path
from tempfile import TemporaryDirectory

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.devices.hardware import detect
from flax_transformer.jobs.resolve import new_job, resolve
from flax_transformer.jobs.start import resumed_record


def job_for(data, valid=None, rate=1e9, **options):
    return new_job(Request.of(data, valid, **options), detect(), rate)


def resumed(job, data=None):
    """The job that --resume makes from this one's record, with the same corpora or with `data`."""
    with TemporaryDirectory() as folder:
        run = Path(folder)
        runs.write_architecture(run, job.settings.saved, job.corpus.tokenizer)
        runs.write_record(run, job.record(run))
        request = Request(data or job.request.data, job.request.valid)
        return resolve(run, resumed_record(run, request))
