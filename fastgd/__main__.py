"""The command line: `python -m fastgd` and `python -m fastgd precompile`."""

import argparse
import warnings


def main() -> None:
    """Parse `sys.argv`, and run the demo or the `precompile` command."""
    parser = argparse.ArgumentParser("python -m fastgd", description="With no command, classify a million digits.")
    command = parser.add_subparsers(dest="command").add_parser("precompile", help="compile and cache the kernels")
    command.add_argument("dtypes", nargs="*", help="input dtypes to compile for, such as float32; by default, all")
    command.add_argument("--jobs", type=int, default=-1, help="process count; by default, one per core")
    command.add_argument("--quiet", action="store_true", help="suppress progress output")
    arguments = parser.parse_args()
    if arguments.command is None:
        from fastgd.demo import run_demo

        run_demo()
        return
    from fastgd.backends.precompilation import NoCacheWarning, precompile

    warnings.simplefilter("error", NoCacheWarning)  # without a cache, the compiled code is lost on exit
    try:
        precompile(arguments.dtypes or None, n_jobs=arguments.jobs, verbose=not arguments.quiet)
    except (ValueError, NoCacheWarning) as error:
        command.error(str(error))


if __name__ == "__main__":
    main()
