from kvplug.testing.doctor import diagnose
from kvplug_cli.options import JsonFlag
from kvplug_cli.text import print_report


def doctor(as_json: JsonFlag = False) -> None:
    """Say what runs here, and why the rest does not. Fails if models cannot run."""
    print_report(diagnose(), as_json)
