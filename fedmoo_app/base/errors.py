"""The errors that fedmoo reports to users, without a traceback."""


class FedmooError(Exception):
    """Bad input or a failed run; the message names the cause."""


class DivergenceError(FedmooError):
    """Training produced weights or losses that are not finite."""


class SettingError(FedmooError):
    """A run-config value that cannot work, shown with one that would."""

    def __init__(self, key: str, value: object, problem: str, example: object) -> None:
        super().__init__(key, value, problem, example)

    def __str__(self) -> str:
        key, value, problem, example = self.args
        return f"{key}={_spelled(value)}: {problem}. Example: {key}={_spelled(example)}"


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f'"{value}"' if isinstance(value, str) else str(value)
