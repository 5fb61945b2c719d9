"""Times the whole method against the plain PyTorch oracle, with full-size weights: `python -m tests.benchmark`."""

import argparse
import importlib.util
import sys
from functools import partial

import torch

import refine3d
from refine3d.harness import devices, replay
from refine3d.harness.quick import Quick
from refine3d.kernels.benchmark import parse_shape, print_row
from refine3d.kernels.timing import compare, machine
from tests import oracle
from tests.stand_in_model import SMALL, fine_tuned, load_state, shots_of, sphere, ulip_state

POINTS = (1024, 2048, 8192, 10_000)
UNTUNED = ["3x777", "7x3001"]
# Forward passes; the objects and views of a training step; and those of a 20-epoch run.
SIZES = {
    "gpu": ([f"{b}x{n}" for n in POINTS for b in (1, 5, 512)] + UNTUNED, (32, 16), (128, 16)),
    "cpu": ([f"{b}x{n}" for n in POINTS for b in (1, 5)] + ["32x1024"] + UNTUNED, (2, 16), (2, 8)),
    "quick": (["2x128"], (2, 2), (2, 2)),
}


class Baseline:
    """The oracle, in pieces that fit memory."""

    def __init__(self, state, device, groups, mixed=False):
        state = {key: tensor.to(device) for key, tensor in state.items()}
        self.model = oracle.Oracle(
            state, groups, heads=len(state["module.pc_projection"]) // 128, fused_attention=mixed
        )
        self.tuned, self.mixed = self.model.tune(self.model.depth - 1), mixed
        self.piece = 128 if device.type == "cuda" else 4

    def embed(self, clouds):
        with torch.autocast(clouds.device.type, torch.bfloat16, enabled=self.mixed):
            return self.model(clouds).float()

    @torch.no_grad()
    def forward(self, clouds):
        return torch.cat([self.embed(piece) for piece in clouds.split(self.piece)])

    def train(self, shots, config):
        clouds, labels, z_text, z_image = shots
        optimizer = torch.optim.SGD(self.tuned, config.lr, config.momentum, weight_decay=config.weight_decay)
        for _ in range(config.epochs):
            for batch in torch.randperm(len(clouds), device=clouds.device).split(config.batch_size):
                owners = torch.arange(len(batch), device=clouds.device).repeat_interleave(config.views)
                for objects in owners.split(self.piece):
                    z = self.embed(oracle.augment(clouds[batch][objects]))
                    loss = oracle.loss(z, objects, labels[batch], z_text, z_image[batch, 0])
                    (loss * len(objects) / len(owners)).backward()
                optimizer.step()
                optimizer.zero_grad()

    def classify(self, cloud, z_text):
        views = torch.cat([cloud, oracle.augment(cloud.expand(4, -1, -1))])
        confidence, votes = (self.forward(views) @ z_text.T / 0.07).softmax(1).max(1)
        return votes[confidence.topk(3).indices].mode().values


def openvino_forward(baseline, clouds, precision):
    """The oracle's layers under OpenVINO, a cloud at a time. It is given the patches, so grouping is not counted."""
    sys.modules["openvino_telemetry"] = None  # or converting a model would be reported to its makers
    import openvino

    class Layers(torch.nn.Module):
        def forward(self, patches, centers):
            return plain.layers(patches, centers)

    plain = oracle.Oracle({key: w.detach() for key, w in baseline.model.w.items()}, fused_attention=True)
    inputs = [oracle.group(cloud, plain.groups, plain.group_size) for cloud in clouds.split(1)]
    program = torch.export.export(Layers(), inputs[0])
    graph = openvino.convert_model(program, input=[each.shape for each in inputs[0]])
    hints = {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f"), "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.compile_model(graph, "CPU", hints)
    return lambda: [compiled([each.numpy() for each in pair]) for pair in inputs]


def operations(encoder):
    """The floating-point operations of our matrix products in the patch encoder, and in one block."""
    hidden, tokens, width = encoder.patches.fc1.out_features, encoder.groups + 1, encoder.patches.out.out_features
    return 2 * encoder.groups * encoder.group_size * 14 * hidden**2, 2 * tokens * (12 * width**2 + 2 * tokens * width)


def matmul_rate(device, dtype, seconds):
    """Floating-point operations a second in a large square matrix product: about the best this machine can do."""
    side = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / compare({"matmul": lambda: matrix @ matrix}, device, seconds)["matmul"]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmark", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--sizes", nargs="+", type=parse_shape, metavar="BATCHxPOINTS", help="only these forward passes"
    )
    parser.add_argument("--seconds", type=float, default=3, help="the least time spent on a row")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--quick", action="store_true", help="a small model at small sizes, to see that it runs")
    args = parser.parse_args(argv)
    device, seconds = devices.pick(args.device), 0 if args.quick else args.seconds
    on_gpu = device.type == "cuda"
    forwards, step, run = SIZES["quick" if args.quick else "gpu" if on_gpu else "cpu"]
    state, groups = (ulip_state(**SMALL), 16) if args.quick else (ulip_state(), 512)

    model = load_state(state, groups, args.device, args.precision)
    baselines = {"baseline": Baseline(state, device, groups)}
    precision = model.backbone.precision
    if precision == "bf16" or args.quick:
        baselines["bf16 baseline"] = Baseline(state, device, groups, mixed=True)
    rate = matmul_rate(device, devices.DTYPES[precision], seconds / 3)
    patches, block = operations(model.encoder)
    forward = patches + len(model.encoder.blocks) * block
    print(f"{machine(device)}; {precision} matmul at {rate / 1e9:,.0f} GFLOP/s\n")
    rows = []

    def against(ours, method, *arguments):
        return {"ours": ours} | {name: partial(method, each, *arguments) for name, each in baselines.items()}

    def row(name, work, contenders, warm_ups=None):
        replay.GRAPHS.clear()
        for _ in range(2 * on_gpu):  # so that the warm-up is the third call, which records a graph
            (warm_ups or contenders)["ours"]()
        times = compare(contenders, device, seconds, warm_ups)
        print_row({"what": name, "share of matmul rate": f"{work / times['ours'] / rate:.0%}"}, times, header=not rows)
        rows.append(name)

    def training(name, objects, views, epochs, views_once=False):
        inputs = [shots_of(sphere(objects, 1024), device)]
        configs = [refine3d.Config(views=views, views_once=views_once, epochs=n, lr=1e-5) for n in (epochs, 1)]
        whole, one_epoch = (
            against(partial(fine_tuned, model, *inputs, each), Baseline.train, *inputs, each) for each in configs
        )
        if on_gpu and epochs > 1:  # the baselines would take minutes, and their steps are timed above
            seconds = compare({"ours": whole["ours"]}, device, 0, warm_ups={"ours": one_epoch["ours"]})["ours"]
            step = 1e3 * seconds / (epochs * objects / configs[0].batch_size)
            print(f"\n{name}, {objects} objects x {views} views: {seconds:.2f} s, {step:.1f} ms a step", flush=True)
            return
        work = objects * views * ((forward - block) * (1 if views_once else epochs) + 3 * block * epochs)
        row(f"{name}, {objects} objects x {views} views", work, whole, one_epoch)

    for batch, points, *_ in args.sizes or map(parse_shape, forwards):
        x = sphere(batch, points).to(device)
        contenders = against(partial(model.encode_points, x), Baseline.forward, x)
        if not (on_gpu or args.quick) and importlib.util.find_spec("openvino"):
            contenders["OpenVINO"] = openvino_forward(baselines["baseline"], x, precision)
        row(f"forward, {batch} x {points:,} points", batch * forward, contenders)
    if not args.sizes:
        one, _, z_text, _ = shots_of(sphere(1, 1024), device)
        ours = partial(refine3d.classify, Quick(model.encoder, precision), one, z_text, refine3d.Config())
        row("one sample with 5-view TTA", 5 * forward, against(ours, Baseline.classify, one, z_text))
        training("training step", *step, epochs=1)
        training("20 epochs, views drawn once", *run, epochs=20, views_once=True)
        if on_gpu:
            training("20 epochs", *run, epochs=20)


if __name__ == "__main__":
    main()
