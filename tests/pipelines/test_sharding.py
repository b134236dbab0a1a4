import random

from draftloop.models.vision.prompts import PromptImage, with_images
from draftloop.pipelines.corpus import Task
from draftloop.pipelines.sharding import SHARD_PROMPTS, cut


def tasks_with(openings, count):
    """Each prompt has one of the openings, of 64 tokens, and then a question of its own."""
    noise = random.Random(0)
    return [Task([noise.randrange(openings)] * 64 + [at] * 20) for at in range(count)]


def shards_of(tasks, answered=()):
    return list(cut(iter(tasks), answered.__contains__))


def in_order(tasks):
    return [tasks[at : at + SHARD_PROMPTS] for at in range(0, len(tasks), SHARD_PROMPTS)]


def test_prompts_with_the_same_opening_come_together_and_none_is_lost():
    tasks = tasks_with(100, 2500)
    shards = shards_of(tasks)
    assert sorted(task.prompt[-1] for shard in shards for task in shard) == list(range(2500))
    assert max(map(len, shards)) == SHARD_PROMPTS

    def prefills(shards):
        return sum(len({task.prompt[0] for task in shard}) for shard in shards)

    assert prefills(shards) < prefills(in_order(tasks)) / 4


def test_prompts_that_gain_little_keep_the_order_of_the_file():
    for openings in 1, 10**6:
        tasks = tasks_with(openings, 500)
        assert shards_of(tasks) == in_order(tasks)


def test_the_first_shard_and_those_with_stored_answers_stay_as_they_are():
    usual = in_order(tasks := tasks_with(100, 1000))
    shards = shards_of(tasks, answered=usual[2:4])
    assert shards[:3] == [usual[0], *usual[2:4]]
    assert usual[1] not in shards
    assert shards_of(tasks, answered=usual) == usual


def test_a_resumed_run_cuts_the_same_shards():
    shards = shards_of(tasks := tasks_with(100, 1000))
    for done in range(len(shards) + 1):
        assert shards_of(tasks, answered=shards[:done]) == shards


def test_a_shorter_run_in_between_does_not_move_the_shards():
    shards = shards_of(tasks := tasks_with(100, 1000))
    assert shards_of(tasks, answered=shards + shards_of(tasks[:128])) == shards


def test_prompts_with_images_keep_the_order_of_the_file():
    tasks = tasks_with(100, 1000)
    tasks[500] = Task(with_images(tasks[500].prompt, [PromptImage(b"picture", "{}", 4)]))
    assert shards_of(tasks) == in_order(tasks)
