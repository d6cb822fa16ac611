"""Array operations, each fused into the layer that makes its latest operand where that layer's loops can follow it.

Every result is a view of a tensor of its own. Only the tensors that another layer reads are ever stored.
"""

import math
from collections.abc import Sequence
from math import prod

from msgspec.structs import replace

from meshloom.errors import BadInput
from meshloom.frontend.nests.draft import Argument, Draft, Lookup, Read, Work
from meshloom.frontend.nests.kernels import Tensors
from meshloom.frontend.onnx.host import Host, packed
from meshloom.ir import views
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.network import MAX_LAYERS
from meshloom.ir.ops import OPS, Kind
from meshloom.ir.views import Axis

MAX_FUSED_VALUES = 64

Value = Host | Layout
Term = Layout | int | float


class Fuser:
    """Collects `drafts` in the order that they will run. `node` is the number, name and operator now being read.

    `channels_last` says how convolutions store their results.
    """

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        self.drafts: list[Draft] = []
        self.hosts: dict[str, Host] = {}
        self.sizes: dict[str, int] = {}
        self.kinds: dict[str, Kind] = {}
        self.tensors = Tensors(self.sizes, self.kinds)
        self.node = (0, "", "")
        self._makers: dict[str, int] = {}
        self._host_names: dict[Host, str] = {}

    def kind(self, value: Value) -> Kind:
        return value.kind if isinstance(value, Host) else self.kinds[value.tensor]

    def view(self, value: Value) -> Layout:
        if isinstance(value, Layout):
            return value
        if value not in self._host_names:
            self._host_names[value] = self._tensor(prod(value.shape), value.kind)
            self.hosts[self._host_names[value]] = value
        return _dense(self._host_names[value], value.shape)

    def dense(self, value: Value) -> Layout:
        """The value as a whole tensor in row-major order: as it is, as its producer writes it, or as a copy."""
        view = self.view(value)
        size, target = prod(view.shape), _dense("", view.shape)
        if size == self.sizes[view.tensor] and view == replace(target, tensor=view.tensor):
            return view
        draft = self._maker(view)
        if draft and self._is_anchor(draft, view, per_row=False):
            order = views.seen_from(view, target, (size,))
            if order and self._follows(draft, order.axes):
                return self._record(draft, Work("copy", (view.tensor,), order.axes[0]), target)
        return self.copy(view, target)

    def copy(self, view: Layout, order: Layout, fill: int | float = 0.0) -> Layout:
        """A new kernel that stores `view` as `order`, a layout that `views.stored_like` made from it or a dense one."""
        draft = self._open(prod(view.shape))
        return self._record(draft, self._copied(draft, Read(_along(order, view), fill)), order)

    def reshape(self, value: Value, shape: Sequence[int]) -> Layout:
        return views.reshaped(self.view(value), shape) or _dense(self.dense(value).tensor, shape)

    def apply(self, op: str, *operands: Value | int | float) -> Layout:
        """An operation of `ir.ops.OPS` on each element, with NumPy's broadcasting."""
        terms = [self._term(operand) for operand in operands]
        shape = _broadcast_shape([operand.shape for operand in operands if isinstance(operand, Host | Layout)])
        if not any(isinstance(term, Layout) for term in terms):
            terms = [self.view(operand) if isinstance(operand, Host) else operand for operand in operands]
        spread = [views.broadcast(term, shape) if isinstance(term, Layout) else term for term in terms]
        if result := self._fuse(op, spread) or self._start(op, spread):
            return result
        spread = [views.broadcast(self.dense(term), shape) if isinstance(term, Layout) else term for term in terms]
        result = self._join(self._open(prod(shape)), _dense("", shape), op, spread, per_row=False)
        assert result, "dense operands always share a nest"
        return result

    def reduce(self, op: str, value: Value, axes: Sequence[int], fill: int | float = 0.0) -> Layout:
        """Combines the elements along `axes`, which stay with a size of 1. The view's borders read as `fill`."""
        view = self.view(value)
        kept = [axis for axis in range(len(view.axes)) if axis not in axes]
        columns = prod(view.shape[axis] for axis in axes)
        draft = self._maker(view)
        if not draft or not self._reduces_in_place(draft, view, axes):
            rows = views.stored_like("", views.transposed(view, kept))
            inside = views.stored_like("", views.transposed(view, axes))
            walks = dict(zip(axes, inside.axes, strict=True))
            walks |= {axis: _strides_times(walk, columns, 1) for axis, walk in zip(kept, rows.axes, strict=True)}
            view = self._reopened(view, Layout("", tuple(walks[axis] for axis in sorted(walks))), fill)
            draft = self.drafts[-1]
        if columns == 1:
            return view
        draft.columns, draft.frame = columns, view
        rest = (_strides_times(walk, 1, columns) if axis in kept else () for axis, walk in enumerate(view.axes))
        work = Work(op, (view.tensor,), draft.walk(per_row=True), per_row=True, reduces=True)
        return self._record(draft, work, views.with_axes(view, rest))

    def product(self, a: Layout, b: Layout) -> Layout:
        """[batch, M, K] times [batch, K, N]. Weights are stored in whatever order the other operand is best read."""
        a, b = views.summed_in_order(a, b, follow_a=not self.is_weight(a))
        shape = (*a.shape[:2], b.shape[2])
        draft = self._open(prod(shape))
        draft.factors = self._packed(a), self._packed(b)
        return self._record(draft, Work("product", (), draft.walk(per_row=False)), _dense("", shape))

    def gather(self, table: Value, indexes: Value, axis: int) -> Layout:
        source, chosen = self.dense(table), self.dense(indexes)
        before, after = source.axes[:axis], source.axes[axis + 1 :]
        rows = replace(source, axes=(*before, *((Digit(size, 0),) for size in chosen.shape), *after))
        chosen = views.broadcast(replace(chosen, axes=chosen.axes + ((),) * len(after)), rows.shape)
        order = _dense("", rows.shape)
        draft = self._open(prod(rows.shape))
        index = _add_read(draft, Read(_along(order, chosen)))
        lookup = Lookup(index, prod(source.shape[axis + 1 :]), source.shape[axis])
        return self._record(draft, self._copied(draft, Read(_along(order, rows), lookup=lookup)), order)

    def concatenate(self, values: Sequence[Value], axis: int) -> Layout:
        """One kernel with a nest for each part. The result's axes lie in the same order as the first part's."""
        parts = [self.view(value) for value in values]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        pace = [abs(walk[-1].stride) if walk else math.inf for walk in parts[0].axes]
        outermost = sorted(range(len(shape)), key=lambda axis: -pace[axis])
        result = _dense(self._tensor(prod(shape), self.kind(parts[0])), [shape[axis] for axis in outermost])
        result = views.transposed(result, map(outermost.index, range(len(shape))))
        draft, start = self._open(0), 0
        for part in parts:
            place = views.sliced(result, axis, range(start, start := start + part.shape[axis]))
            assert place, "each axis of the result is one digit"
            source, place = (views.grouped(view, outermost) for view in (part, place))
            nest = Draft(draft.name, prod(part.shape))
            nest.works[result.tensor] = Work(
                "copy", (_add_read(nest, Read(source)),), place.axes[0], offset=place.offset
            )
            draft.parts.append(nest)
        self._makers[result.tensor] = len(self.drafts) - 1
        draft.operators[result.tensor] = self.node[::2]
        return result

    def _term(self, operand: Value | int | float) -> Term:
        """A known scalar is a literal, unless it is one that a saved design cannot spell."""
        if isinstance(operand, Host) and operand.known and prod(operand.shape) == 1:
            number = operand.value({}).item()
            if math.isfinite(number):
                return float(number) if operand.kind == "float" else int(number)
        return self.view(operand) if isinstance(operand, Host) else operand

    def _fuse(self, op: str, terms: list[Term]) -> Layout | None:
        """Adds the operation to the layer that makes its latest operand."""
        operands = [term for term in terms if isinstance(term, Layout)]
        draft = self._maker(max(operands, key=lambda view: self._makers.get(view.tensor, -1)))
        if not draft or len(draft.works) >= MAX_FUSED_VALUES:
            return None
        for anchor in (*operands, draft.frame):
            for per_row in (False, True):
                usable = anchor and anchor.shape == operands[0].shape and self._is_anchor(draft, anchor, per_row)
                if anchor and usable and (result := self._join(draft, anchor, op, terms, per_row)):
                    return result
        return None

    def _start(self, op: str, terms: list[Term]) -> Layout | None:
        """Opens a kernel that runs in the order of its largest operand."""
        model = max((term for term in terms if isinstance(term, Layout)), key=lambda view: self.sizes[view.tensor])
        result = self._join(self._open(prod(model.shape)), views.stored_like("", model), op, terms, per_row=False)
        if not result:
            self.drafts.pop()
        return result

    def _join(self, draft: Draft, anchor: Layout, op: str, terms: list[Term], per_row: bool) -> Layout | None:
        """`anchor` maps the operation's indexes onto the draft's points, or its rows."""
        seen: list[Term] = []
        for term in terms:
            if isinstance(term, Layout):
                walked = views.seen_from(anchor, term, (prod(anchor.shape),))
                if walked is None:
                    return None
                term = views.with_axes(walked, [(*walked.axes[0], Digit(draft.columns if per_row else 1, 0))])
                if own := draft.works.get(term.tensor):
                    if term.offset or term.axes[0] != own.walk:
                        return None
                elif self._maker(term) is draft or (draft.factors and self.kind(term) != "float"):
                    return None
            seen.append(term)
        if not self._follows(draft, [term.axes[0] for term in seen if isinstance(term, Layout)]):
            return None
        args = tuple(_argument(draft, term) for term in seen)
        return self._record(draft, Work(op, args, draft.walk(per_row), per_row), anchor)

    def _is_anchor(self, draft: Draft, view: Layout, per_row: bool) -> bool:
        """Whether the view's addresses number the draft's points, or its rows."""
        work = draft.works.get(view.tensor)
        numbered = work is not None and work.per_row == per_row and work.walk == draft.walk(per_row)
        return numbered and views.covers(view, draft.rows if per_row else draft.size)

    def _follows(self, draft: Draft, walks: Sequence[Axis]) -> bool:
        if draft.factors:
            return all(views.split(walk, draft.product_shape) is not None for walk in walks)
        return views.aligned([*draft.walks(), *walks]) is not None

    def _reduces_in_place(self, draft: Draft, view: Layout, axes: Sequence[int]) -> bool:
        """A kernel can reduce its own value along its innermost points. Each pass over a row reads its inputs again,
        which a gather should not."""
        columns = prod(view.shape[axis] for axis in axes)
        return (
            not draft.factors
            and draft.columns in (1, columns)
            and not any(read.lookup for read in draft.reads.values())
            and self._is_anchor(draft, view, per_row=False)
            and views.covers(views.transposed(view, axes), columns)
            and self._follows(draft, [(Digit(draft.size // columns, 1), Digit(columns, 0))])
        )

    def _reopened(self, view: Layout, order: Layout, fill: int | float) -> Layout:
        """The value in a new kernel. A square is taken again there, so that a norm's producer stores one tensor."""
        draft = self._maker(view)
        work = draft.works.get(view.tensor) if draft else None
        if draft and work and work.op == "fmul" and work.args[0] == work.args[1] and not view.borders:
            root = draft.works.get(str(work.args[0]))
            if root and root.walk == work.walk:
                copied = self.copy(replace(view, tensor=str(work.args[0])), order)
                return self.apply("fmul", copied, copied)
        return self.copy(view, order, fill)

    def is_weight(self, view: Layout) -> bool:
        return view.tensor in self.hosts and not self.hosts[view.tensor].streamed and not view.borders

    def _packed(self, view: Layout) -> Layout:
        """A weight is stored as the product reads it. A batch that shares it keeps one copy."""
        if not self.is_weight(view):
            return view
        shared = not any(digit.stride for digit in view.axes[0])
        once = replace(view, axes=view.axes[1:]) if shared else view
        return views.broadcast(self.view(packed(self.hosts[view.tensor], once)), view.shape)

    def _copied(self, draft: Draft, read: Read) -> Work:
        return Work("copy", (_add_read(draft, read),), draft.walk(per_row=False))

    def _record(self, draft: Draft, work: Work, view: Layout) -> Layout:
        """Names the work's result, and gives `view` of it."""
        if work.op == "copy":
            source = str(work.args[0])
            kind = self.kinds[draft.reads[source].view.tensor if source in draft.reads else source]
        else:
            kind = "float" if work.op == "product" else OPS[work.op].gives
        name = self._tensor(draft.rows if work.per_row else draft.size, kind)
        draft.works[name], draft.operators[name] = work, self.node[::2]
        self._makers[name] = len(self.drafts) - 1 if draft is self.drafts[-1] else self._makers[next(iter(draft.works))]
        return replace(view, tensor=name)

    def _open(self, size: int) -> Draft:
        if len(self.drafts) >= MAX_LAYERS:
            raise BadInput(f"the network is over the limit of {MAX_LAYERS:,} layers")
        self.drafts.append(Draft(self.node[1], size))
        return self.drafts[-1]

    def _maker(self, view: Layout) -> Draft | None:
        return self.drafts[self._makers[view.tensor]] if view.tensor in self._makers else None

    def _tensor(self, size: int, kind: Kind) -> str:
        name = f"t{len(self.sizes)}"
        self.sizes[name], self.kinds[name] = size, kind
        return name


def _dense(tensor: str, shape: Sequence[int]) -> Layout:
    view = dense(tensor, tuple(shape))
    return views.with_axes(view, view.axes)


def _broadcast_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    sizes = [set(axis) for axis in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    if any(len(axis - {1}) > 1 or 0 in axis for axis in sizes):
        raise BadInput(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(map(max, sizes))


def _along(order: Layout, view: Layout) -> Layout:
    walked = views.seen_from(order, view, (prod(view.shape),))
    assert walked, "the order was made for this view"
    return walked


def _strides_times(walk: Axis, numerator: int, denominator: int) -> Axis:
    return tuple(Digit(digit.size, digit.stride * numerator // denominator) for digit in walk)


def _argument(draft: Draft, term: Term) -> Argument:
    if not isinstance(term, Layout):
        return term
    return term.tensor if term.tensor in draft.works else _add_read(draft, Read(term))


def _add_read(draft: Draft, read: Read) -> str:
    name = next((name for name, other in draft.reads.items() if other == read), f"x{len(draft.reads)}")
    draft.reads[name] = read
    return name
