dmlstats:
  # How long ranks wait for a worker that sends no heartbeat. A slow worker is waited for, and no
  # worker is ever removed from the cluster.
  collective-timeout: 60s

  # Where kernels run. "auto": GPU data stays on its GPU, host data on a dask-cuda worker streams
  # through that worker's GPU, and all else runs on the CPU. Also "cpu" and "cuda".
  device: auto

  # "auto": GPU ranks merge summaries through NCCL, which does not encrypt, unless the cluster uses
  # TLS. true allows NCCL with TLS too. With false, they always use Dask's connections.
  nccl: auto

  # "auto": a bar for work that lasts over 2 s, in a terminal or notebook only. Also true and false.
  progress: auto

  # "auto": an iterative fit keeps lazy input, if it fits in half of the free memory. Also false.
  cache: auto

  # "auto": on the first use of an empty kernel cache, up to four processes compile the kernels of
  # the most common calls. Also false.
  background-compilation: auto
