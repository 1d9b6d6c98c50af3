"""The maths grader: `grader`, which calls on replies, notation, answers, numbers and worker."""
