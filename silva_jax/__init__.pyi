from .data.algorithm_examples import AlgorithmExamples as AlgorithmExamples
from .data.algorithms import (
    Algorithm as Algorithm,
    make_algorithm_runs as make_algorithm_runs,
)
from .data.catalog import (
    MissingDataError as MissingDataError,
    dataset_names as dataset_names,
    load_dataset as load_dataset,
)
from .data.datasets import (
    ArrayDataset as ArrayDataset,
    GraphDataset as GraphDataset,
    ItemDataset as ItemDataset,
    NodeDataset as NodeDataset,
    SequenceDataset as SequenceDataset,
    StateDataset as StateDataset,
)
from .data.examples import (
    ArrayExamples as ArrayExamples,
    Batch as Batch,
    Examples as Examples,
    GraphExamples as GraphExamples,
    NodeExamples as NodeExamples,
    SimulatedExamples as SimulatedExamples,
)
from .data.fields import (
    make_reaction_diffusion as make_reaction_diffusion,
    make_screened_poisson as make_screened_poisson,
    read_pdebench as read_pdebench,
)
from .data.mnist import read_mnist as read_mnist
from .data.molecules import (
    hartree_fock_matrices as hartree_fock_matrices,
    make_molecules as make_molecules,
    stack_molecules as stack_molecules,
)
from .data.pictures import (
    read_flow as read_flow,
    read_image as read_image,
    read_trimap as read_trimap,
)
from .data.planetoid import read_planetoid as read_planetoid
from .data.receipt import DataReceipt as DataReceipt
from .data.scenes import (
    make_coils as make_coils,
    make_composites as make_composites,
    make_leaves as make_leaves,
    make_mixtures as make_mixtures,
)
from .data.synthetic import (
    make_communities as make_communities,
    make_growth_states as make_growth_states,
    make_oscillator as make_oscillator,
    make_rings as make_rings,
    make_spirals as make_spirals,
)
from .data.tables.dataset import (
    TabularDataset as TabularDataset,
    load_tabular_dataset as load_tabular_dataset,
)
from .data.tables.model import TableModel as TableModel
from .data.tu import read_tu as read_tu
from .diagnostics.attack import pgd_attack as pgd_attack
from .diagnostics.comparison import (
    TransitionComparison as TransitionComparison,
    compare_silva_transitions as compare_silva_transitions,
)
from .diagnostics.jacobian import (
    full_jacobian as full_jacobian,
    hutchinson_jacobian_norm as hutchinson_jacobian_norm,
    jacobian_regularization_loss as jacobian_regularization_loss,
)
from .diagnostics.plots import plot_residuals as plot_residuals, plot_spectrum as plot_spectrum
from .diagnostics.spectrum import (
    damped_spectral_radius as damped_spectral_radius,
    outer_eigenvalues as outer_eigenvalues,
    spectral_radius as spectral_radius,
)
from .diagnostics.stability import (
    StabilityReport as StabilityReport,
    stability_report as stability_report,
)
from .experiments.augmentations import (
    RandomShift as RandomShift,
    SimulatedStates as SimulatedStates,
)
from .experiments.checkpoints import load_model as load_model, save_model as save_model
from .experiments.checks import (
    FamilyChecks as FamilyChecks,
    check_silva_family as check_silva_family,
)
from .experiments.devices import (
    Parallel as Parallel,
    move_to_device as move_to_device,
    resolve_device as resolve_device,
)
from .experiments.evidence import run_silva_evidence as run_silva_evidence
from .experiments.image_metrics import (
    end_point_error as end_point_error,
    image_scores as image_scores,
    matting_errors as matting_errors,
    spectral_angle as spectral_angle,
)
from .experiments.objectives import (
    CLASSIFICATION as CLASSIFICATION,
    EULER as EULER,
    REGRESSION as REGRESSION,
    RESTORATION as RESTORATION,
    MarginLoss as MarginLoss,
    Metric as Metric,
    Objective as Objective,
)
from .experiments.pipeline import (
    PipelineContext as PipelineContext,
    SILVAExperimentHooks as SILVAExperimentHooks,
    run_silva_experiment_pipeline as run_silva_experiment_pipeline,
)
from .experiments.protocols import (
    silva_family_experiment_protocol as silva_family_experiment_protocol,
)
from .experiments.regularizers import (
    Consistency as Consistency,
    IntervalPenalty as IntervalPenalty,
    KLPenalty as KLPenalty,
)
from .experiments.report import (
    SILVAEvidenceReport as SILVAEvidenceReport,
    Summary as Summary,
    Trial as Trial,
)
from .experiments.settings import TrainConfig as TrainConfig
from .experiments.tasks.algorithm import algorithm_objective as algorithm_objective
from .experiments.tasks.inpainting import DenoisingObjective as DenoisingObjective
from .experiments.training import (
    FitResult as FitResult,
    Splits as Splits,
    evaluate as evaluate,
    fit_supervised as fit_supervised,
)
from .experiments.trials import TrainingTask as TrainingTask, seed_keys as seed_keys
from .families.algorithm_learner import AlgorithmLearner as AlgorithmLearner
from .families.bayesian import (
    BayesianResult as BayesianResult,
    SILVABayesianDEQ as SILVABayesianDEQ,
)
from .families.certified import (
    IntervalBounds as IntervalBounds,
    IntervalCertificate as IntervalCertificate,
    SILVACertifiedEquilibrium as SILVACertifiedEquilibrium,
)
from .families.diffusion import (
    SILVADiffusionRestorationEquilibrium as SILVADiffusionRestorationEquilibrium,
    TimeConditionedDenoiser as TimeConditionedDenoiser,
)
from .families.economic import (
    EconomicResult as EconomicResult,
    GaussianShocks as GaussianShocks,
    SILVADynamicEconomicEquilibrium as SILVADynamicEconomicEquilibrium,
)
from .families.flow import SILVADEQFlow as SILVADEQFlow
from .families.fno import SILVAFNODEQ as SILVAFNODEQ, silva_fno_deq as silva_fno_deq
from .families.hamiltonian import (
    SILVAHamiltonianEquilibrium as SILVAHamiltonianEquilibrium,
)
from .families.hyperspectral import (
    SILVASparseHyperspectralEquilibrium as SILVASparseHyperspectralEquilibrium,
)
from .families.inverse_imaging import (
    SILVAInverseImagingEquilibrium as SILVAInverseImagingEquilibrium,
)
from .families.joint import (
    Generator as Generator,
    SILVAJointInferenceEquilibrium as SILVAJointInferenceEquilibrium,
)
from .families.lipschitz_image import (
    SILVALipschitzImageEquilibrium as SILVALipschitzImageEquilibrium,
)
from .families.lipschitz_multiscale import (
    SILVALipschitzMultiscaleEquilibrium as SILVALipschitzMultiscaleEquilibrium,
)
from .families.magnetic_particle import (
    ConcentrationPrior as ConcentrationPrior,
    SILVAMagneticParticleEquilibrium as SILVAMagneticParticleEquilibrium,
)
from .families.matting import SILVAImageMattingEquilibrium as SILVAImageMattingEquilibrium
from .families.multiscale_vision import (
    SILVAMultiscaleClassifier as SILVAMultiscaleClassifier,
    SILVAMultiscaleDEQ as SILVAMultiscaleDEQ,
)
from .families.orbital_hamiltonian import SILVAOrbitalHamiltonian as SILVAOrbitalHamiltonian
from .families.reasoner import (
    SILVAAlgorithmicReasoner as SILVAAlgorithmicReasoner,
)
from .families.recurrent import (
    RecurrentResult as RecurrentResult,
    SILVARecurrentEquilibriumNetwork as SILVARecurrentEquilibriumNetwork,
)
from .families.robust import (
    RobustResult as RobustResult,
    SILVALipschitzRobustEquilibrium as SILVALipschitzRobustEquilibrium,
)
from .families.smoothing import (
    SILVASerializedSmoothingEquilibrium as SILVASerializedSmoothingEquilibrium,
    SmoothingCertificate as SmoothingCertificate,
)
from .families.snapshot import (
    SILVASnapshotCompressiveEquilibrium as SILVASnapshotCompressiveEquilibrium,
)
from .families.spatiotemporal import (
    SILVAImplicitSpatiotemporalEquilibrium as SILVAImplicitSpatiotemporalEquilibrium,
)
from .families.subhomogeneous import (
    SILVASubhomogeneousEquilibrium as SILVASubhomogeneousEquilibrium,
    SILVASubhomogeneousGraphEquilibrium as SILVASubhomogeneousGraphEquilibrium,
    SILVASubhomogeneousImageEquilibrium as SILVASubhomogeneousImageEquilibrium,
)
from .graph.branch import (
    BoundedBranch as BoundedBranch,
    IdentityTerm as IdentityTerm,
    SelfInteraction as SelfInteraction,
)
from .graph.channels import (
    ChannelSelfAttentionGlobal as ChannelSelfAttentionGlobal,
    DynamicChannelLocal as DynamicChannelLocal,
    MultiHeadChannelAttentionGlobal as MultiHeadChannelAttentionGlobal,
    StaticChannelGlobal as StaticChannelGlobal,
)
from .graph.knn import make_knn_edge_index as make_knn_edge_index
from .graph.local import (
    GraphAttentionLocal as GraphAttentionLocal,
    GraphLocal as GraphLocal,
    GridLocal as GridLocal,
    TopKLocal as TopKLocal,
)
from .graph.padding import pad_graphs as pad_graphs
from .graph.structure import Graph as Graph, make_graph as make_graph
from .graph.whole import (
    GatedMeanFieldGlobal as GatedMeanFieldGlobal,
    MeanFieldGlobal as MeanFieldGlobal,
    TopKGlobalAttention as TopKGlobalAttention,
)
from .layers.blocks import (
    DenseEquilibrium as DenseEquilibrium,
    SILVAFixedPointBlock as SILVAFixedPointBlock,
    SILVAMultiscaleDEQBlock as SILVAMultiscaleDEQBlock,
)
from .layers.cortex import SILVACortexLayer as SILVACortexLayer
from .layers.cortex_network import (
    SILVACortexNetwork as SILVACortexNetwork,
    silva_cortex_network as silva_cortex_network,
)
from .layers.equilibrium import (
    Equilibrium as Equilibrium,
    EquilibriumResult as EquilibriumResult,
    NetworkResult as NetworkResult,
)
from .layers.explicit import ExplicitNetwork as ExplicitNetwork
from .layers.layer import SILVALayer as SILVALayer
from .layers.network import SILVAGraphNetwork as SILVAGraphNetwork
from .layers.predictor import Predictor as Predictor
from .layers.preset import SILVAGraphPresetNetwork as SILVAGraphPresetNetwork
from .layers.reductions import (
    silva_deq as silva_deq,
    silva_deq_reduction_layer as silva_deq_reduction_layer,
    silva_generalized_layer as silva_generalized_layer,
    silva_message_passing_reduction_layer as silva_message_passing_reduction_layer,
)
from .layers.stack import SILVAStack as SILVAStack
from .layers.state_dict import load_state_dict as load_state_dict
from .nn.bounds import (
    convolution_norm_bound as convolution_norm_bound,
    limit_norm as limit_norm,
    spectral_norm_bound as spectral_norm_bound,
)
from .nn.dense import StimulusEncoder as StimulusEncoder
from .nn.dynamics import Diffusion as Diffusion, Reaction as Reaction
from .nn.flax_adapter import FlaxModule as FlaxModule
from .nn.images import ImageEncoder as ImageEncoder
from .nn.orbitals import orbital_energies as orbital_energies, orbital_rotation as orbital_rotation
from .nn.point import silva_point_architecture as silva_point_architecture
from .nn.priors import (
    BoundedCNNPrior as BoundedCNNPrior,
    Prior as Prior,
    RidgePrior as RidgePrior,
    UNetPrior as UNetPrior,
)
from .nn.sensing import (
    BlurOperator as BlurOperator,
    FunctionOperator as FunctionOperator,
    IdentityOperator as IdentityOperator,
    MaskedFourierOperator as MaskedFourierOperator,
    MaskOperator as MaskOperator,
    MatrixOperator as MatrixOperator,
    RadonOperator as RadonOperator,
    SensingOperator as SensingOperator,
)
from .nn.warping import correlation_lookup as correlation_lookup, warp as warp
from .solvers.config import SolverConfig as SolverConfig
from .solvers.failure import (
    ConvergenceError as ConvergenceError,
    ConvergenceWarning as ConvergenceWarning,
)
from .solvers.linear import GMRES as GMRES
from .solvers.methods.auto import Auto as Auto
from .solvers.methods.newton import NewtonKrylov as NewtonKrylov
from .solvers.methods.picard import Picard as Picard
from .solvers.methods.secant import Anderson as Anderson, Broyden as Broyden
from .solvers.recording import Solve as Solve, record_solves as record_solves
from .solvers.result import (
    BackwardProbe as BackwardProbe,
    SolverResult as SolverResult,
    Status as Status,
)
from .solvers.solve import solve_equilibrium as solve_equilibrium
from .solvers.staging import disable_rewrites as disable_rewrites

__version__: str
