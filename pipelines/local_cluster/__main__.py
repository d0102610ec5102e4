from cyclopts import App

from pipelines import local_cluster
from pipelines.runtime.exit_status import exit_on_failure


def main() -> None:
    app = App(
        name="python -m pipelines.local_cluster",
        help=local_cluster.__doc__,
        result_action="return_zero",
        suppress_keyboard_interrupt=False,
    )
    app.command(local_cluster.start_cluster, name="up")
    app.command(local_cluster.stop_cluster, name="down")
    with exit_on_failure():
        app()


if __name__ == "__main__":
    main()
