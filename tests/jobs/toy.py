"""A whole recipe, as small as one can be: each document in capitals, on a line of one file."""

from tokenproof.base.storage.paths import as_path
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.figures import OutputFigures
from tokenproof.jobs.recipe import Assembled, Output, Recipe
from tokenproof.jobs.run import find_inputs, run
from tokenproof.jobs.workers.executor import Executor


class ShoutSettings(ReadOptions, frozen=True, kw_only=True):
    ending: str = "!"


class Shouting:
    name = "str.upper"

    def __init__(self, ending):
        self.ending = ending

    def __call__(self, chunks, out, number):
        lines = next(chunks).converted(self.line)
        return Output({"lines": len(lines)}, ["".join(lines).encode()])

    def line(self, text):
        if not text.strip():
            raise BadRecord("nothing-to-shout", "The document is blank.")
        return " ".join(text.upper().split()) + self.ending + "\n"


class Figures(OutputFigures, kw_only=True):
    lines: int


class ShoutRecipe(Recipe):
    name = "shout"
    figures_type = Figures

    def __init__(self, settings):
        self.settings = settings

    def owns(self, name):
        return name == "loud.txt"

    def reader(self):
        return Reader(self.settings)

    def methods(self):
        return [Shouting(self.settings.ending)]

    def assemble(self, results, out):
        file, lines = out.file("loud.txt"), 0
        for result in results:
            file.write(result.data[0])
            lines += result.counts["lines"]
        return Assembled({"lines": lines})


def prepare_shout(inputs, output, on_error="fail", executor="local", workers=1, shard=None, **more):
    recipe, place = ShoutRecipe(ShoutSettings(on_error=on_error)), as_path(output)
    with Executor(executor, workers, shard) as running:
        return run(
            recipe,
            find_inputs(place, recipe.reader().options, {}, inputs, owns=recipe.owns),
            place,
            running,
            more,
        )
