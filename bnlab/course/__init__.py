"""What the notebooks use to check and measure the reader's kernels."""

from bnlab.course import elementwise, reductions
from bnlab.course.exercise import Attempt, Exercise
from bnlab.course.generated import generated
from bnlab.course.ladder import Batch, Ladder, Rung

__all__ = ["EXERCISES", "Attempt", "Batch", "Exercise", "Ladder", "Rung", "generated"]

EXERCISES = {exercise.name: exercise for exercise in elementwise.EXERCISES + reductions.EXERCISES}
