"""The one exception that reaches an operator as a message instead of a traceback."""


class MemqosError(Exception):
    """Something is missing or wrong, and the operator can put it right."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".strip())
        self.problem = problem
        self.remedy = remedy
