"""Scripts on the wafer model, against the same loops in eager PyTorch."""

import copy
import json

import pytest

from waferc import Error

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
slow = pytest.mark.slow


def small():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def data(count=6, size=4):
    return [(torch.randn(size, 5), torch.randn(size, 3)) for _ in range(count)]


def assert_same(found, wanted):
    """Within 1e-4 of each tensor's scale."""
    found, wanted = (torch.utils._pytree.tree_leaves(x) for x in (found, wanted))
    for x, y in zip(map(torch.as_tensor, found), map(torch.as_tensor, wanted), strict=True):
        assert (x - y).abs().max() <= 1e-4 * y.abs().max()


def plain_step(model, optimizer, then=lambda: None):
    def step(x, y):
        optimizer.zero_grad()
        (loss := functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        then()
        return loss.detach()

    return step


@pytest.fixture
def both_ways(cstorch, use, executor):
    """Runs `script(model, trace, batches)` eagerly and on the wafer, and compares what it gives."""

    def run(script, model=None, batches=None, **options):
        model, batches = model or small(), batches or data()
        eager, backend = copy.deepcopy(model), use(**options)
        wanted = script(eager, lambda step: step, batches)
        found = script(cstorch.compile(model), cstorch.trace, executor(batches))
        assert_same([found, model.state_dict()], [wanted, eager.state_dict()])
        assert all(type(x) is nn.Parameter for x in model.parameters())
        return backend

    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        pytest.param("Adam", {"amsgrad": True, "weight_decay": 0.1}, marks=slow),
        pytest.param("Adam", {"foreach": True}, marks=slow),
        pytest.param("AdamW", {"fused": True}, marks=slow),
        pytest.param("SGD", {"momentum": 0.9, "dampening": 0.3}, marks=slow),
        pytest.param("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, marks=slow),
        pytest.param("RMSprop", {}, marks=slow),
        pytest.param("Adagrad", {}, marks=slow),
    ],
)
def test_stock_optimizers_with_a_stock_schedule_and_a_short_last_batch(both_ways, name, options):
    def script(model, trace, batches):
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.05, **options)
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
        step = trace(plain_step(model, optimizer, lambda: warmup.step()))
        return [step(*batch) for batch in batches], optimizer.state_dict()["state"]

    backend = both_ways(script, batches=data(5) + data(1, size=3))
    reports = backend.artifact_dir.glob("cs_*/compile_report.json")
    assert {json.loads(path.read_text())["batch"] for path in reports} == {3, 4}


def test_the_script_may_read_and_write_state_between_steps(both_ways):
    def script(model, trace, batches):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        step, weight = trace(plain_step(model, optimizer)), next(model.parameters())
        for number, batch in enumerate(batches):
            step(*batch)
            if number == 1:
                seen.append(copy.deepcopy(weight))
            if number == 2:
                weight.data.mul_(0.5)
                optimizer.param_groups[0]["lr"] = 0.02
            if number == 3:
                view = model.state_dict()["2.bias"]
            if number > 3:
                seen.append(view.clone())
        return seen

    both_ways(script)


@slow
def test_tensors_that_a_step_keeps_in_python_objects(both_ways):
    def script(model, trace, batches):
        carried, losses = {"hidden": None}, []

        class Trainer:
            def __init__(self):
                self.total, self.calls = torch.zeros(()), 0

            @trace
            def step(self, x, y):
                hidden = model(x).detach()
                if carried["hidden"] is not None:
                    hidden = hidden + carried["hidden"] / 2
                carried["hidden"], loss = hidden, functional.mse_loss(hidden, y)
                self.total = self.total + loss
                losses.append(loss)
                return loss.item()

        trainer, numbers = Trainer(), []
        for batch in batches:
            numbers.append(trainer.step(*batch))
            trainer.calls += 1
            if trainer.calls == 3:
                trainer.total = torch.zeros(())
        return numbers, losses, trainer.total, carried

    both_ways(script)


@slow
def test_gradients_accumulate_over_calls_and_layers_thaw(both_ways):
    def script(model, trace, batches):
        optimizer, first = torch.optim.SGD(model.parameters(), 0.1, 0.9), next(model.parameters())
        first.requires_grad_(False)

        @trace
        def step(x, y, update):
            functional.mse_loss(model(x), y).backward()
            if update:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

        for number, (x, y) in enumerate(batches):
            first.requires_grad_(number >= 2)
            step(x, y, update=number % 2 == 1)
        return []

    both_ways(script)


@slow
def test_evaluation_between_steps_sees_the_new_weights_and_mode(both_ways):
    def script(model, trace, batches):
        step, found = trace(plain_step(model, torch.optim.SGD(model.parameters(), 0.1))), []
        for x, y in batches:
            step(x, y)
            with torch.no_grad():
                model.eval()
                found.append(model(x))
                model.train()
        return found

    both_ways(script, nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3)))


@slow
@pytest.mark.parametrize("options", [{"mode": "streaming"}, {"replicas": 2}])
def test_the_compilers_modes(both_ways, options):
    def script(model, trace, batches):
        step = trace(plain_step(model, torch.optim.SGD(model.parameters(), 0.1, 0.9)))
        return [step(*batch) for batch in batches]

    both_ways(script, **options)


@pytest.mark.parametrize("kind", ["CPU", "CSX"])
def test_closures_checkpoint_steps_and_metrics(cstorch, use, executor, kind):
    use(kind)
    model, batches, log, bodies = small().eval(), data(3), [], []
    compiled, accuracy = cstorch.compile(model), cstorch.metrics.AccuracyMetric("accuracy")
    mean, steps = cstorch.metrics.MeanMetric("mean"), executor(batches, 7, checkpoint_steps=3)
    note = cstorch.step_closure(lambda value: log.append(value.item()))
    save = cstorch.checkpoint_closure(lambda: log.append(f"saved {steps.user_iteration}"))

    @cstorch.trace
    def step(x, y):
        bodies.append(None)
        accuracy(y.argmax(1), compiled(x).argmax(1), weights=torch.tensor([1, 1, 0, 1]))
        note(mean(x[0, 0]))

    for batch in steps:
        step(*batch)
        save()
        log.append("body ends")
        if steps.iteration == 1:
            mean.reset()
    assert [x for x in log if "saved" in str(x)] == ["saved 3", "saved 6", "saved 7"]
    assert log[0] == "body ends" and len(bodies) == (1 if kind == "CSX" else 7)
    used = (batches * 3)[:7]
    assert_same(log[-2], torch.stack([x[0, 0] for x, _ in used[2:]]).mean())
    right = torch.stack([model(x).argmax(1) == y.argmax(1) for x, y in used])[:, [0, 1, 3]]
    assert_same(float(accuracy), right.float().mean())
    with pytest.raises(Error, match="only in a DataExecutor's loop"):
        save()


@pytest.mark.parametrize("kind", ["CPU", pytest.param("CSX", marks=slow)])
def test_a_dynamic_loss_scale_skips_overflows(cstorch, use, executor, kind):
    use(kind)
    model, batches = small(), data(6)
    eager, compiled = copy.deepcopy(model), cstorch.compile(model)
    batches[1][1][0, 0] = 3e38
    optimizer = cstorch.optim.SGD(model.parameters(), 1.0, 0.9)
    schedule = cstorch.optim.lr_scheduler.StepLR(optimizer, 0.1, 1, 0.5)
    scaler = cstorch.amp.GradScaler("dynamic", 64, steps_per_increase=2)

    @cstorch.trace
    def step(x, y):
        cstorch.amp.optimizer_step(functional.mse_loss(compiled(x), y), optimizer, scaler, 0.3)
        schedule.step()
        return scaler.get_scale()

    assert [step(*batch).item() for batch in executor(batches)] == [64, 32, 32, 32, 64, 64]
    reference = torch.optim.SGD(eager.parameters(), 0.1, 0.9)
    reference.register_step_pre_hook(
        lambda *_: [nn.utils.clip_grad_norm_(eager.parameters(), 0.3), None][1]
    )
    step = plain_step(eager, reference, torch.optim.lr_scheduler.StepLR(reference, 1, 0.5).step)
    for batch in batches[:1] + batches[2:]:
        step(*batch)
    assert_same(model.state_dict(), eager.state_dict())


@slow
def test_set_half_dtype_compiles_in_mixed_precision(cstorch, use, executor):
    backend, model = use(), small().eval()
    cstorch.amp.set_half_dtype("bfloat16")
    for x, _ in executor(data(1)):
        error = (cstorch.compile(model)(x) - model(x)).abs().max()
    assert 1e-5 < error < 2e-2
    assert backend.programs["Sequential"].report["precision"] == "mixed"


@pytest.mark.parametrize("flag", ["validate_only", pytest.param("compile_only", marks=slow)])
def test_compiling_alone_takes_no_step(cstorch, use, executor, flag):
    backend, model = use(**{flag: True}), small()
    before, compiled = copy.deepcopy(model.state_dict()), cstorch.compile(model)
    step = cstorch.trace(plain_step(compiled, cstorch.optim.Adam(model.parameters())))
    (loss,) = [step(*batch) for batch in executor(data(), 100)]
    assert loss.isnan() and all(torch.equal(x, before[k]) for k, x in model.state_dict().items())
    assert bool(list(backend.artifact_dir.glob("cs_*"))) == (flag == "compile_only")
    assert not any(getattr(x, "has_weights", False) for x in backend.programs.values())


def test_gradients_flow_on_the_meta_device(cstorch, use, executor):
    backend = use(compile_only=True)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.SELU()).to("meta")
    compiled, optimizer = cstorch.compile(model), cstorch.optim.SGD(model.parameters(), 0.1)

    @cstorch.trace
    def step(x, y):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(compiled(x), y)).backward()
        optimizer.step()
        return loss

    for batch in executor([(torch.ones(3, 5), torch.arange(3))], 1):
        step(*batch)
    (program,) = backend.programs.values()
    assert program.report["multiply_adds"] == 2 * (3 * 5 * 9)


def test_muon_is_pytorchs(cstorch, use):
    use("CPU")
    ours, batches = nn.Linear(5, 3, bias=False), data()
    theirs, options = copy.deepcopy(ours), {"lr": 0.02, "weight_decay": 0, "nesterov": False}
    stock = torch.optim.Muon(theirs.parameters(), adjust_lr_fn="match_rms_adamw", **options)
    start = ours.weight.detach().clone()
    for model, optimizer in (
        (ours, cstorch.optim.Muon(ours.parameters(), **options)),
        (theirs, stock),
    ):
        for batch in batches:
            plain_step(model, optimizer)(*batch)
    # Each makes five iterations in bfloat16, and rounds at other places.
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()


def test_what_a_program_cannot_do_is_refused_and_leaves_the_model_whole(cstorch, use):
    use()
    model, (x, y), kept = small(), data()[0], None
    compiled, optimizer = cstorch.compile(model), torch.optim.Adam(model.parameters())
    step = plain_step(compiled, optimizer)

    def branches():
        return 1 if step(x, y) > 1 else 2

    def keeps():
        nonlocal kept
        kept = step(x, y)

    for function, words in (branches, "test_loop.py:.*branches on"), (keeps, "variable kept"):
        with pytest.raises(Error, match=words):
            cstorch.trace(function)()
    with pytest.raises(Error, match="outside a traced function"):
        compiled(x)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    assert plain_step(model, optimizer)(x, y).isfinite()


def test_a_second_step_without_the_scalers_update_is_refused(cstorch, use):
    use("CPU")
    model, scaler = cstorch.compile(small()), cstorch.amp.GradScaler(128)
    optimizer = cstorch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(model(torch.ones(5)).sum()).backward()
    scaler.step(optimizer)
    with pytest.raises(Error, match=r"Call scaler\.update"):
        scaler.step(optimizer)


def test_one_sparsity_does_not_serve_two_models_with_the_same_names(cstorch, use):
    use("CPU")
    first, second = (cstorch.compile(small()) for _ in range(2))
    first.apply(sparsity := cstorch.sparse.Static(0.5))
    with pytest.raises(Error, match="Configure one for each model"):
        second.apply(sparsity)


def test_leaving_the_loop_before_a_checkpoint_is_saved_warns(cstorch, use, executor, caplog):
    use("CPU")
    for _ in executor(data(), checkpoint_steps=1):
        cstorch.checkpoint_closure(print)()
        break
    assert "before its closures ran" in caplog.text


def test_a_counter_that_the_host_sets_past_32_bits_is_refused(cstorch, use, executor):
    use()
    counter = torch.zeros((), dtype=torch.int64)
    step = cstorch.trace(lambda x, y: x * counter.add_(1))
    with pytest.raises(Error, match="needs more than 32 bits"):
        for batch in executor(data()):
            step(*batch)
            counter.fill_(2**32 + 1)
