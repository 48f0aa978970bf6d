"""The flags with which an example moves from this machine's cores to a Dask cluster."""

import contextlib

import parallel_device as pdev


def add_device_flags(parser):
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--devices", type=int, help="how many CPU devices; by default, one per core")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask cluster")


@contextlib.contextmanager
def open_device(args):
    if args.scheduler is None:
        with pdev.ParallelDevice(args.devices) as dev:
            yield dev
        return
    from distributed import Client

    from parallel_device.dask import devices

    with Client(args.scheduler) as client, pdev.ParallelDevice(devices(client)) as dev:
        yield dev
