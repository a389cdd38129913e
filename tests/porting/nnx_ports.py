"""Ports in NNX. Tests get this module from `ports.with_nnx()`."""

from flax import nnx

from tests.porting.originals import HEADS, WIDTH


class CrossAttention(nnx.Module):
    def __init__(self, fault=""):
        self.mixer = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, dropout_rate=0.1, deterministic=False, rngs=nnx.Rngs(0)
        )
        if fault != "dropout":
            self.eval()

    def __call__(self, x, memory):
        return self.mixer(x, memory)


class ConvNet(nnx.Module):
    def __init__(self, fault=""):
        rngs = nnx.Rngs(0)
        self.a = nnx.Conv(3, 4, (3, 3), use_bias=False, rngs=rngs)
        self.b = nnx.BatchNorm(4, use_running_average=fault != "statistics", rngs=rngs)
        self.c = nnx.Conv(4, 6, (3, 3), 2, padding=1, feature_group_count=2, rngs=rngs)
        self.d = nnx.BatchNorm(6, use_running_average=True, rngs=rngs)
        self.e = nnx.Linear(24, 5, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.b(self.a(x.transpose(0, 2, 3, 1))))
        x = nnx.max_pool(nnx.relu(self.d(self.c(x))), (2, 2), (2, 2))
        return self.e(x.reshape(len(x), -1))


class Recurrent(nnx.Module):
    def __init__(self, cell):
        rngs = nnx.Rngs(0)
        self.steps = nnx.RNN(getattr(nnx, cell)(WIDTH, 7, rngs=rngs))
        self.last = nnx.Linear(7, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(self.steps(x))


class KeyedDropout(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(WIDTH, 3, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.3, deterministic=True)

    def __call__(self, x, rngs):
        return self.drop(self.dense(x), rngs=rngs)
