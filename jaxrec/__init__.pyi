from .data.datasets import download as download
from .data.filters import cut_sessions as cut_sessions, cut_windows as cut_windows, drop_rare as drop_rare
from .data.interactions import Interactions as Interactions
from .data.readers import read as read
from .data.splits import Split as Split, split as split
from .distributed.devices import Devices as Devices
from .engine.callbacks import Epoch as Epoch, tensorboard as tensorboard, time_limit as time_limit
from .engine.ensembling import blend as blend, chain as chain
from .engine.fit import fit as fit
from .errors import InputError as InputError
from .evaluation import Report as Report, evaluate as evaluate
from .models import MODELS as MODELS
from .models.ensemble.model import Ensemble as Ensemble
from .models.neighbours.ease import EASE as EASE
from .models.neighbours.knn import ItemKNN as ItemKNN, UserKNN as UserKNN
from .models.neighbours.last_item import LastItemKNN as LastItemKNN
from .models.neighbours.spectral_filter import SpectralFilter as SpectralFilter
from .models.pairwise.boostfm import BoostFM as BoostFM
from .models.pairwise.bpr import BPR as BPR
from .models.pairwise.climf import CLiMF as CLiMF
from .models.pairwise.gbpr import GBPR as GBPR
from .models.pairwise.geobpr import GeoBPR as GeoBPR
from .models.pairwise.lambdafm import LambdaFM as LambdaFM
from .models.pairwise.pitf import PITF as PITF
from .models.pairwise.prfm import PRFM as PRFM
from .models.pairwise.social_bpr import SocialBPR as SocialBPR
from .models.pairwise.tfmap import TFMAP as TFMAP
from .models.popularity import Popularity as Popularity, SessionPopularity as SessionPopularity
from .models.ratings.autorec import AutoRec as AutoRec
from .models.ratings.deepfm import DeepFM as DeepFM
from .models.ratings.fm import FM as FM
from .models.ratings.mf import MF as MF
from .models.ratings.rbm import RBM as RBM
from .models.sequential.caser import Caser as Caser
from .models.sequential.fossil import Fossil as Fossil
from .models.sequential.gated_scan import GatedScan as GatedScan
from .models.sequential.gru4rec import GRU4Rec as GRU4Rec
from .models.sequential.grurec import GRURec as GRURec
from .models.sequential.markov import FMC as FMC, FPMC as FPMC
from .models.sequential.nextitnet import NextItNet as NextItNet
from .models.sequential.sasrec import SASRec as SASRec
from .models.whole_data.eals import EALS as EALS
from .models.whole_data.fbgd import FBGD as FBGD
from .models.whole_data.ials import IALS as IALS
from .models.whole_data.icd import ICD as ICD
from .models.whole_data.wals import WALS as WALS
from .serving.export import export as export
from .serving.recommender import Recommender as Recommender, load as load
from .serving.results import Recommendations as Recommendations
from .version import __version__ as __version__
