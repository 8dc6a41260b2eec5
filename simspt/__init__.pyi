# The public names. Editors and mypy read this file, and so does __init__.py.

from .analysis.compare import Comparison as Comparison
from .analysis.compare import compare as compare
from .analysis.convert import Conversion as Conversion
from .analysis.convert import convert as convert
from .analysis.explain import Explanation as Explanation
from .analysis.explain import explain as explain
from .analysis.info import Summary as Summary
from .analysis.info import info as info
from .analysis.machines import MachineList as MachineList
from .analysis.machines import machines as machines
from .analysis.predict import Prediction as Prediction
from .analysis.predict import predict as predict
from .analysis.record import Recording as Recording
from .analysis.record import record as record
from .analysis.results import Result as Result
from .analysis.scale import Scaling as Scaling
from .analysis.scale import scale as scale
from .analysis.screen import Screening as Screening
from .analysis.screen import screen as screen
from .analysis.sites import Profile as Profile
from .analysis.sites import sites as sites
from .analysis.stability import Stability as Stability
from .analysis.stability import stability as stability
from .analysis.sweep import Sweep as Sweep
from .analysis.sweep import sweep as sweep
from .engine.run.hook import Simulation as Simulation
from .engine.scenario import Scenario as Scenario
from .formats import load as load
from .graph.builder import GraphBuilder as GraphBuilder
from .graph.graph import Graph as Graph
from .graph.program import Program as Program
from .lab.calibrate import Calibration as Calibration
from .lab.calibrate import calibrate as calibrate
from .lab.demo import Demonstration as Demonstration
from .lab.demo import demo as demo
from .lab.report import Report as Report
from .lab.report import report as report
from .lab.verify import Verification as Verification
from .lab.verify import verify as verify
from .machine.machine import Machine as Machine
from .markers import point as point
from .markers import region as region
from .support.errors import SimsptError as SimsptError

__version__: str
