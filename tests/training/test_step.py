import copy

import pytest
import torch

from memfit import InputError, Job, Recipe
from memfit.core.catalogue import find_device
from memfit.models.sources import find_model
from memfit.savers.attention_kernel import ungroup_heads
from memfit.tasks.base.resolve import resolve
from memfit.training.step import TrainingStep
from memfit.training.workload import Workload

CPU = torch.device("cpu")


def workload(folder, recipe, **options):
    torch.manual_seed(0)
    resolved = resolve(find_model(folder), Job(folder, seq=16, **options), recipe, "cpu")
    return Workload.build(resolved, find_device("cpu"))


def micro_batches():
    ids = torch.randint(512, (2, 2, 16), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(16) < 13).long().expand(2, -1)
    return [{"input_ids": rows, "attention_mask": mask, "labels": rows.where(mask == 1, -100)} for rows in ids]


def plain_updates(model, batches, max_norm):
    before = [parameter.detach().clone() for parameter in model.parameters()]
    loss = sum(model(**batch).loss for batch in batches) / len(batches)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return loss, [parameter.detach() - old for parameter, old in zip(model.parameters(), before, strict=True)]


@pytest.mark.parametrize("options", [{}, {"checkpointing": True}, {"attention": "flash"}, {"attention": "eager"}])
def test_the_step_updates_weights_as_a_plain_loop_does(model_folder, options):
    reference = workload(model_folder(), Recipe()).model
    before = copy.deepcopy(reference)
    unclipped = plain_updates(copy.deepcopy(reference), micro_batches(), max_norm=1e9)[1]
    loss, expected = plain_updates(reference, micro_batches(), max_norm=0.5)

    ours = workload(model_folder(), Recipe(**options), optimizer="sgd", optimizer_arg="lr=1.0", max_grad_norm=0.5)
    our_loss = TrainingStep(ours.model, ours.job, ours.recipe, CPU)(micro_batches())
    updates = [new - old for new, old in zip(ours.model.parameters(), before.parameters(), strict=True)]

    torch.testing.assert_close(our_loss, loss)
    torch.testing.assert_close(updates, expected, atol=1e-6, rtol=1e-4)
    assert all(parameter.grad is None for parameter in ours.model.parameters())
    with pytest.raises(AssertionError):  # The tolerance is tight enough to notice a step that does not clip.
        torch.testing.assert_close(updates, unclipped, atol=1e-6, rtol=1e-4)


def test_ungrouping_heads_changes_no_result(model_folder):
    grouped, ungrouped = (workload(model_folder(), Recipe()).model for _ in range(2))
    ungroup_heads(ungrouped)
    ids = micro_batches()[0]["input_ids"]
    assert ungrouped.config._attn_implementation != grouped.config._attn_implementation
    torch.testing.assert_close(ungrouped(ids).logits, grouped(ids).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_arg": "beta=0.9"}, "betas"),
        ({"optimizer_arg": "eps=-1"}, "refuses"),
        ({"lora": 4, "lora_targets": "q_proj,v_prj"}, "v_proj"),
    ],
)
def test_bad_optimizer_and_adapter_options_are_refused(model_folder, options, message):
    with pytest.raises(InputError, match=message):
        ours = workload(model_folder(), Recipe(), **options)
        TrainingStep(ours.model, ours.job, ours.recipe, CPU)
