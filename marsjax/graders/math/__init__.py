"""The parts of the maths grader, in the order used: replies, notation, answers, numbers, worker."""
