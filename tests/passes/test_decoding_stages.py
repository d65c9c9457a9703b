"""The tiler that gives each dimension of a decoding stage one place."""

from dialects import nn
from dialects.fabric import TargetOp
from passes.match import MatchPass
from passes.pipeline import run_passes
from passes.sizing.decoding import decoding_tiler
from passes.sizing.rectangles import Rectangles
from passes.sizing.tables import Sizer
from wafer_model.target import WSE3


def test_sequences_share_the_weights_where_copies_would_not_fit():
    b = nn.Builder()
    x = b.input("x", nn.TensorSpec((8, 4096), "float32"))
    for shape in (4096, 14336), (14336, 4096):
        x = b.map("tanh", b.contract("bi,io->bo", x, b.constant(nn.TensorSpec(shape, "float32"))))
    b.output("y", x)
    b.module.body.block.add_op(TargetOp(WSE3))
    run_passes([MatchPass()], b.module)
    sizer, sizes = Sizer(b.module), Rectangles(((128, 128), (128, 192), (192, 256), (512, 512)))
    tiler = decoding_tiler(sizer.stage(sizer.everything), sizes, sizer.policy)
    assert (tiler.bytes <= sizer.budget).all()
