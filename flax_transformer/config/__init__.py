"""Every setting, declared once: its type, default, range and help.

The command line's options, the keys of `--config` and the keywords of `train` all come from here.
"""

# ruff: noqa: F401  (these are for the rest of the package)
from flax_transformer.config.data import MIXING, READING, DataConfig, cache_folder
from flax_transformer.config.fields import flag, option, settings_of
from flax_transformer.config.model import BANNED_LOGIT, ModelConfig
from flax_transformer.config.presets import BY_RULE, CLASSIC_FORM, PRESETS, T5_FORM
from flax_transformer.config.request import CORPORA, SETTINGS, Request, gather_settings
from flax_transformer.config.saved import SavedConfig, Settings, TextConfig
from flax_transformer.config.search import BEAM, LENGTH_PENALTY, Sampling, SearchConfig
from flax_transformer.config.training import BUDGETS, STATE_BYTES, Precision, TrainConfig
