"""`sweep`: many jobs on local processes, a Dask cluster or Slurm, with none lost or done twice."""

from jaxtrust.sweeps._result import JobReport, SweepResult
from jaxtrust.sweeps._sweep import status, sweep

__all__ = ["JobReport", "SweepResult", "status", "sweep"]
