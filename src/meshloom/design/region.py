"""A region: the part of a phase that one mapper builds, and the ports through which it trades tiles with others."""

from meshloom.design.cells import LoopSchedule
from meshloom.design.cgra import CgraSchedule
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.tensix import TensixSchedule
from meshloom.ir.record import Record

Schedule = GemmSchedule | LoopSchedule | TensixSchedule | CgraSchedule


class Region(Record, frozen=True):
    """Its stages are those that name it. `schedule` tells the model and the report what the mapper chose; the
    simulator runs the stages alone."""

    schedule: Schedule
