"""The environment that pipelines run in."""

IN_WORKER_VARIABLE = "FEEDLINE_IN_WORKER"

# The user's own values win.
PROCESS_ENVIRONMENT = {
    # There is a process for each core already.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Otherwise each process would walk a set of strings in its own order.
    "PYTHONHASHSEED": "0",
    # Copies of 8 MiB and more go past the cache, which saves reading the slot that they overwrite. glibc
    # would choose by the size of the cache, and virtual machines report that of their whole host.
    # And memory that one record frees stays for the next, which would otherwise fault it in again.
    "GLIBC_TUNABLES": (
        "glibc.cpu.x86_non_temporal_threshold=0x800000"
        ":glibc.malloc.mmap_threshold=0x1000000:glibc.malloc.trim_threshold=0x4000000"
    ),
    "PYTHONUNBUFFERED": "1",
    # Lets a module that starts a service be caught doing so inside a worker.
    IN_WORKER_VARIABLE: "1",
}
