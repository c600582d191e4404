"""A small transformer, and its hand-written tensor-parallel form on plain tensors."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    heads: int = 4
    head_width: int = 8
    vocabulary: int = 37
    length: int = 6
    relu: bool = False
    fused: bool = False  # one projection for queries, keys and values
    tied: bool = False
    nested: bool = False  # the model returns a dict, and the attention a tuple

    @property
    def width(self):
        return self.heads * self.head_width


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        if shape.fused:
            self.qkv = nn.Linear(shape.width, 3 * shape.width)
        else:
            self.q, self.k, self.v = (nn.Linear(shape.width, shape.width) for _ in range(3))
        self.out = nn.Linear(shape.width, shape.width)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.shape.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (p.unflatten(-1, (-1, self.shape.head_width)).transpose(1, 2) for p in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        result = self.out(mixed.transpose(1, 2).flatten(2))
        return (result, None, [k, v]) if self.shape.nested else result


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm1 = nn.LayerNorm(shape.width)
        self.attention = Attention(shape)
        self.norm2 = nn.LayerNorm(shape.width)
        self.up = nn.Linear(shape.width, 2 * shape.width)
        self.act = nn.ReLU() if shape.relu else nn.GELU()
        self.down = nn.Linear(2 * shape.width, shape.width)

    def forward(self, x):
        attended = self.attention(self.norm1(x))
        x = x + (attended[0] if isinstance(attended, tuple) else attended)
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """A stage of a pipeline sets the modules that it lacks to None, or deletes its blocks."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.reentrant = None  # True or False checkpoints each block
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.position = nn.Embedding(shape.length, shape.width)
        self.blocks = nn.ModuleDict({str(index): Block(shape) for index in range(shape.layers)})
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        if shape.tied:
            self.embed.weight = self.head.weight

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x) + self.position(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks.values():
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        if self.head is None:
            return x
        logits = self.head(self.norm(x))
        return {"logits": logits, "hidden": (x,)} if self.shape.nested else logits


def loss_of(output, tokens):
    logits = output["logits"] if isinstance(output, dict) else output
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return SumForward.forward(ctx, grad, ctx.group), None


def share_of(tensor, dim, group, sections=1):
    folded = tensor.detach().unflatten(dim, (sections, -1))
    mine = folded.tensor_split(dist.get_world_size(group), dim + 1)[dist.get_rank(group)]
    return nn.Parameter(mine.flatten(dim, dim + 1).clone(), tensor.requires_grad)


class ColumnLinear(nn.Module):
    """Each rank computes some of the output's features."""

    def __init__(self, linear, group, sections=1):
        super().__init__()
        self.group = group
        self.weight = share_of(linear.weight, 0, group, sections)
        self.bias = share_of(linear.bias, 0, group, sections)

    def forward(self, x):
        return F.linear(SumBackward.apply(x, self.group), self.weight, self.bias)


class RowLinear(nn.Module):
    """Each rank has some of the input's features, and their products are summed."""

    def __init__(self, linear, group):
        super().__init__()
        self.group = group
        self.weight, self.bias = share_of(linear.weight, 1, group), linear.bias

    def forward(self, x):
        total = SumForward.apply(F.linear(x, self.weight), self.group)
        return total + self.bias.to(total.dtype)


def cut_by_hand(model, group):
    for block in model.blocks.values():
        attention = block.attention
        for name in ["qkv"] if model.shape.fused else "qkv":
            setattr(attention, name, ColumnLinear(getattr(attention, name), group, len(name)))
        attention.out = RowLinear(attention.out, group)
        block.up, block.down = ColumnLinear(block.up, group), RowLinear(block.down, group)
