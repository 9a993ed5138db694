"""What the savers rely on private names for."""

import torch
from savers_equivalence import small_model

from memfit.savers import internals


def test_ops_say_what_they_write():
    first, second = torch.ones(1), torch.ones(1)
    assert internals.op_name(torch.ops.aten.mm.out) == "mm"
    assert not list(internals.written_tensors(torch.ops.aten.add.Tensor, (first, second), {}))
    (written,) = internals.written_tensors(torch.ops.aten.add_.Tensor, (first, second), {})
    assert written is first
    (written,) = internals.written_tensors(torch.ops.aten.neg.out, (first,), {"out": second})
    assert written is second


def test_a_step_can_skip_its_hooks():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad, optimizer, calls = torch.ones(1), torch.optim.SGD([weight], lr=1), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    internals.step_without_hooks(optimizer)
    assert (weight.item(), calls) == (0, [])


def test_stand_ins_leave_the_module_alone():
    module, calls = torch.nn.Sequential(torch.nn.ReLU()), []
    module.register_forward_hook(lambda *_: calls.append(1))
    assert internals.symbolic_module(module, {"0": torch.nn.Identity()})(-1) == -1
    assert getattr(internals.with_children(module, {"0": 5}), "0") == 5
    assert isinstance(module[0], torch.nn.ReLU)
    assert not calls


def test_transformers_keeps_its_checkpointing_where_it_did():
    model, batch = small_model("llama")
    model.gradient_checkpointing_enable()
    assert callable(vars(model.model.layers[0])[internals.CHECKPOINT_FUNCTION])
    calls = []
    (handle,) = vars(model)[internals.INPUT_HOOK_HANDLES[0]]
    internals.swap_hook(handle, lambda *_: calls.append(1))
    model(**batch)
    assert calls == [1]


def test_the_hooks_in_force_are_seen():
    assert internals.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert internals.saved_tensors_hooks() == (abs, repr)
