"""What many scripts need."""

from marsjax import Task

TASK = Task("What is 2 + 2?", ("4",))


def first_word(text, answers):
    """A grader for scripts."""
    return text.split()[0] in answers


def user(text):
    return {"role": "user", "content": text}
