"""BatchNorm as people write it."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Frozen(nn.Module):
    """Buffers only, and an eps that no attribute shows."""

    def __init__(self, channels):
        super().__init__()
        for name, fill in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full([channels], fill))

    def std(self):
        return (self.running_var + 1e-5).sqrt()

    def forward(self, x):
        gain = self.weight / self.std()
        return x * gain.view(1, -1, 1, 1) + (self.bias - self.running_mean * gain).view(1, -1, 1, 1)


class NoEps(Frozen):
    def std(self):
        return self.running_var.sqrt()


class EpsOutside(Frozen):
    def std(self):
        return self.running_var.sqrt() + 1e-3


class FrozenFunctional(Frozen):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=1e-3)


class FrozenRelu(Frozen):
    def forward(self, x):
        return super().forward(x).relu()


class WithAct(nn.BatchNorm2d):
    """Its own call of batch_norm, then an activation."""

    def __init__(self, channels, **options):
        super().__init__(channels, **options)
        self.act = nn.ReLU6(inplace=True)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        held = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(F.batch_norm(x, *held, self.training, self.momentum, self.eps))


class Textbook(nn.Module):
    """Channels last, plain attributes with names of their own, and momentum as the weight of the past."""

    def __init__(self, channels, eps=1e-3, momentum=0.9):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.ones(channels))
        self.c, self.d, self.small, self.decay = torch.ones(channels), torch.zeros(channels), eps, momentum

    def forward(self, x):
        var, mean = self.c, self.d
        if self.training:
            var, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
            self.c = self.decay * self.c + (1 - self.decay) * var.detach()
            self.d = self.decay * self.d + (1 - self.decay) * mean.detach()
        return (x - mean) / (var + self.small).sqrt() * self.b + self.a


class ConvThenNorm(Frozen):
    def __init__(self, channels):
        super().__init__(channels)
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return super().forward(self.conv(x))


class Bare(nn.Module):
    """A call of batch_norm on rows of one buffer, which shows only when the module runs."""

    def __init__(self, channels):
        super().__init__()
        self.register_buffer("statistics", torch.tensor([[0.0], [1.0]]).repeat(1, channels))

    def forward(self, x):
        return F.batch_norm(x * 2, *self.statistics, training=self.training)
