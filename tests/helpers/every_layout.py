"""A plan beside a full simulation of every layout that it could have had, with the savers fixed."""

from typing import NamedTuple

from memfit.api.estimate import forecast
from memfit.api.plan import Question
from memfit.api.request import Request, read_devices
from memfit.planning.knobs import Batches
from memfit.planning.layouts import layouts_of
from memfit.planning.meshes import surveyed

NO_SAVERS = {"attention": "sdpa", "loss": "plain", "optimizer_impl": "fused", "tiling": False, "offload": ()}
NO_SAVERS |= {"checkpointing": False, "alloc_conf": "expandable_segments:True"}


class Comparison(NamedTuple):
    plan: object
    forecasts: dict
    """For each layout but the pipelines, whose own search the planner calls."""

    @property
    def regret(self):
        """The plan's step time over the best."""
        return self.plan.forecast.step_seconds / min(each.step_seconds for each in self.forecasts.values() if each.fits)

    @property
    def broken_bounds(self):
        return [
            layout.recipe
            for layout, each in self.forecasts.items()
            if layout.figures.seconds > 1.01 * each.step_seconds or (layout.figures.lacking_bytes and each.fits)
        ]


def compare(model, device, memory=None, links=None, **options):
    devices = read_devices(device, memory, None, links)
    question = Question.about_model(model, devices, NO_SAVERS | {"libraries": "none"} | options)
    question.planner.explains = False
    problem = question.planner.problem
    layouts = layouts_of(problem, Batches(options["global_batch"]), surveyed(problem))[0]
    request = Request(problem.source, problem.job, None, None)
    others = (each for each in layouts if not each.is_pipeline)
    forecasts = {each: forecast(request.with_recipe(each.recipe), devices[0]) for each in others}
    return Comparison(question.plan(quiet=True), forecasts)
