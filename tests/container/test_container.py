"""`make test-container`: the real image, by `docker run` and by the SageMaker SDK, with no network."""

import json
import os
import runpy
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from support.aws import BUCKET, ROLE, WHERE, hurry
from support.data import (
    LABELS,
    ROOT,
    SAMPLE,
    public_data,
    read_csv,
    read_json,
    val_scores,
    write_csv,
    write_folder,
    write_imdb_job,
    write_job,
)
from support.hosting import Hosting, in_docker
from support.reference import update_error, weights_of
from support.running import predict, run, run_cold
from support.tiny import save_model, save_sentencepiece_model

pytestmark = pytest.mark.container

IMAGE = os.environ.get("BERTSMITH_IMAGE", "bertsmith")
SERVING_IMAGE = os.environ.get("BERTSMITH_SERVING_IMAGE", f"{IMAGE}-serving")


def train_sh(out, *flags, **env):
    return run_cold(*flags, command=[ROOT / "local_test/train.sh"], env={"IMAGE": IMAGE, "OUT": out, **env})


def test_docker_run_chooses_among_the_baked_models_and_trains_the_sample(out):
    result = train_sh(out, "--epochs", "1").ok()
    assert result.stdout.count("Probing ") == 2
    assert result.values("val_accuracy")[-1] > 0.7
    assert result.stderr == ""
    assert read_json(out / "model/bertsmith.json")["labels"] == (SAMPLE / "labels.csv").read_text().split()
    assert read_json(out / "output/data/metrics.json")["rows"] == {"train": 240, "val": 60}


def test_docker_run_fails_with_the_causes_in_the_failure_file(out):
    train_sh(out, "--multi-label", "maybe", "--model-name", "acme/absent").refused()
    reason = (out / "output/failure").read_text()[:1024]
    assert "multi_label is 'maybe'" in reason and "`model` channel" in reason
    assert not list((out / "model").iterdir())


def test_a_hand_made_tree_trains_on_two_replicas(tmp_path, out, bert):
    write_folder(write_job(tmp_path, {"processes": "2", "epochs": "1"}))
    shutil.copytree(bert, tmp_path / "input/data/model")
    result = train_sh(out, INPUT=tmp_path / "input").ok()
    assert "on 2 replicas" in result.stdout
    assert result.stderr == ""


def test_the_image_reads_a_checkpoint_with_only_a_sentencepiece_file(tmp_path, out):
    write_folder(write_job(tmp_path, {"epochs": "1"}))
    save_sentencepiece_model(tmp_path / "input/data/model", "deberta-v2")
    train_sh(out, INPUT=tmp_path / "input").ok()
    assert (out / "model/model_out/tokenizer.json").is_file()


def test_the_image_has_no_compiler_and_nothing_under_opt_ml():
    script = "command -v gcc cc g++ clang; ls -d /opt/ml; echo looked"
    assert run_cold("run", "--rm", "--entrypoint", "sh", IMAGE, "-c", script, command=["docker"]).stdout == "looked\n"


def test_docker_stop_saves_and_a_rerun_ends_where_an_unbroken_run_does(tmp_path, bert):
    def command(base):
        return ["docker", "run", "--rm", "--name", name, "--env=OMP_NUM_THREADS=1", f"--volume={base}:/opt/ml", IMAGE]

    name, bases = f"bertsmith-test-{os.getpid()}", [tmp_path / "stopped", tmp_path / "unbroken"]
    for base in bases:
        write_folder(write_job(base, {"epochs": "100", "global_batch_size": "8"})).joinpath("val.csv").unlink()
        shutil.copytree(bert, base / "input/data/model")
        (base / "checkpoints").mkdir()
    with subprocess.Popen(command(bases[0]), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("epoch=1;") for line in process.stdout)
            first = run_cold("exec", name, "cat", "/proc/1/cmdline", command=["docker"]).stdout
        finally:
            subprocess.Popen(["docker", "stop", name], stdout=subprocess.DEVNULL)
            process.communicate(timeout=60)
    assert first.split("\0")[1:3] == ["/opt/venv/bin/bertsmith", "train"]
    assert process.returncode == 143
    assert read_json(bases[0] / "model/bertsmith.json")["finished"] is False

    resumed, _ = (run_cold(command=command(base)).ok() for base in bases)
    assert "Resuming at update" in resumed.stdout
    for path in ("model/model_out/model.safetensors", "output/data/metrics.json"):
        assert (bases[0] / path).read_bytes() == (bases[1] / path).read_bytes()


@pytest.fixture
def local_session(tmp_path, monkeypatch, aws):
    """The SDK's local mode, without telemetry. What it still asks of AWS goes to moto."""
    for name, value in aws.env.items():
        monkeypatch.setenv(name, value)
    import boto3
    from sagemaker.local import LocalSession, entities, local_session

    for module in (entities, local_session):  # the SDK asks Docker for its context, and Podman has none
        monkeypatch.setattr(module, "get_docker_host", lambda: "localhost")
    session = LocalSession(boto3.Session("testing", "testing", region_name="us-east-1"), default_bucket="unused")
    session.config = {"local": {"local_code": True, "container_root": str(tmp_path)}}
    yield session
    for endpoint in session.sagemaker_client._endpoints.values():  # one that failed to start would outlive the tests
        with suppress(FileNotFoundError):  # it is stopped already
            endpoint.stop()
    session.sagemaker_client._endpoints.clear()


def fit(session, out, channels, hosts, script=None, **hyperparameters):
    from sagemaker.estimator import Estimator

    out.mkdir()
    estimator = Estimator(
        IMAGE,
        role="arn:aws:iam::111111111111:role/unused",
        instance_count=hosts,
        instance_type="local",
        output_path=f"file://{out}",
        sagemaker_session=session,
        hyperparameters=hyperparameters,
        **(script or {}),
    )
    estimator.fit({name: f"file://{folder}" for name, folder in channels.items()})
    for name in ("model", "output"):
        shutil.unpack_archive(next(out.rglob(f"{name}.tar.gz")), out / name)
    return estimator


def test_the_sdk_estimator_fits_alike_on_one_host_and_two(tmp_path, data, local_session, capfd):
    start = save_model(tmp_path / "start", labels=LABELS)
    shutil.make_archive(tmp_path / "channel/model", "gztar", start)
    channels = {"training": data, "model": tmp_path / "channel"}
    config = {"epochs": 2, "optimizer_type": "sgd", "dropout": 0, "global_batch_size": 7}
    encodings = {"multi_label": False, "label_col": ["label"], "finetuned_model": None}
    for hosts in (1, 2):
        fit(local_session, out := tmp_path / str(hosts), channels, hosts, **config, **encodings)
        log = capfd.readouterr().out
        assert log.count("Saved model: val_loss=") == 1 and f"on {hosts} replica" in log
        assert "\u2501" not in log
        assert read_json(out / "model/bertsmith.json")["finished"]
        assert read_json(out / "output/data/metrics.json")["steps"] == 10
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "12")) < 1e-4


def test_the_sdk_deploys_predicts_and_transforms(tmp_path, out, data, bert, local_session):
    from sagemaker import deserializers, serializers

    estimator = fit(local_session, out, {"training": data, "model": bert}, 1, epochs=1)
    texts, expected = [row["text"] for row in read_csv(data / "val.csv")], val_scores(out / "output", "data")
    predictor = estimator.deploy(1, "local")
    try:
        answers = json.loads(predictor.predict(json.dumps({"inputs": texts})))
        assert [each["scores"] for each in answers] == [pytest.approx(row, abs=1e-4) for row in expected]
        predictor.serializer, predictor.deserializer = serializers.JSONSerializer(), deserializers.JSONDeserializer()
        assert dict(predictor.predict({"text": texts[0]})) == pytest.approx(expected[0], abs=1e-4)
    finally:
        predictor.delete_endpoint()

    # Wide enough to be cut into several requests, with a bad record in the last.
    rows = [(f"{number}", texts[number % 9], "x" * 5000) for number in range(500)]
    write_csv(tmp_path / "in/rows.csv", [("id", "text", "notes"), *rows[:-1], ("broken",), rows[-1]])
    (tmp_path / "answers").mkdir()
    transformer = estimator.transformer(1, "local", output_path=f"file://{tmp_path}/answers")
    transformer.transform(f"file://{tmp_path}/in", content_type="text/csv", split_type="Line", logs=False)
    answered = read_csv(next((tmp_path / "answers").rglob("rows.csv.out")))
    assert [row["text"] for row in answered] == [*(row[1] for row in rows[:-1]), "broken", rows[-1][1]]
    assert float(answered[-1]["confidence_1"]) == pytest.approx(max(expected[499 % 9].values()), abs=1e-4)


def test_a_processing_job_evaluates_a_training_jobs_archive(aws, tmp_path, trained, local_session):
    from sagemaker.processing import ProcessingInput, ProcessingOutput, Processor

    archive = shutil.make_archive(tmp_path / "model", "gztar", trained / "model")
    for path, key in ((archive, "job/model.tar.gz"), (trained / "data/val.csv", "data/val.csv")):
        aws.client("s3").upload_file(path, BUCKET, key)
    folder = "/opt/ml/processing"
    Processor(ROLE, IMAGE, 1, "local", entrypoint=["bertsmith"], sagemaker_session=local_session).run(
        arguments=["evaluate", f"{folder}/model", f"{folder}/data/val.csv", "--out", f"{folder}/out"],
        inputs=[
            ProcessingInput(f"s3://{BUCKET}/job/model.tar.gz", f"{folder}/model"),
            ProcessingInput(f"s3://{BUCKET}/data/val.csv", f"{folder}/data"),
        ],
        outputs=[ProcessingOutput(f"{folder}/out", f"s3://{BUCKET}/scores")],
    )
    (later,) = (json.loads(content) for key, content in aws.objects("scores").items() if key.endswith("metrics.json"))
    job = read_json(trained / "results/metrics.json")
    assert later["test"]["accuracy"] == job["val"]["accuracy"]


def test_the_serving_image_has_no_torch_and_reads_every_format(trained, tmp_path):
    import pandas as pd

    frame, mounts = (
        pd.read_csv(trained / "data/val.csv"),
        [f"--volume={trained}/model:/model:ro", f"-v={tmp_path}:/data"],
    )
    frame.to_parquet(tmp_path / "a.parquet"), frame.to_excel(tmp_path / "b.xlsx", index=False)
    docker = ["docker", "run", "--rm", *mounts, SERVING_IMAGE]
    for name in ("a.parquet", "b.xlsx"):
        lines = run_cold("predict", "/model", f"/data/{name}", command=docker, format="jsonl").ok().stdout.splitlines()
        assert [json.loads(line)["scores"] for line in lines] == [
            pytest.approx(row, abs=1e-4) for row in val_scores(trained)
        ]
    run_cold("predict", "/model", "/data/a.parquet", command=docker, engine="torch").refused("full image")


def served_answer(model, image):
    """To fast-bert's request, from a read-only folder and on the port that the server is given."""
    name = f"bertsmith-serve-{os.getpid()}"
    options = [f"--volume={model}:/opt/ml/model:ro", "--env=SAGEMAKER_BIND_TO_PORT=9000", "-p=127.0.0.1::9000"]
    with subprocess.Popen(
        ["docker", "run", "--rm", "--name", name, *options, image, "serve"], stdout=subprocess.PIPE
    ) as process:
        try:
            assert any(line.startswith(b"Serving ") for line in process.stdout)
            address = run_cold("port", name, "9000", command=["docker"]).stdout.strip()
            request = Request(f"http://{address}/invocations", b'{"text": "a"}', {"Content-Type": "application/json"})
            answer = json.load(build_opener(ProxyHandler({})).open(request))
        finally:
            subprocess.Popen(["docker", "stop", name], stdout=subprocess.DEVNULL)
            process.communicate(timeout=60)
    assert process.returncode == 143
    return answer


def test_the_serving_image_serves_a_read_only_model_on_the_port_it_is_given(trained):
    assert len(served_answer(trained / "model", SERVING_IMAGE)) == 3


def test_fast_berts_samples_train_on_two_replicas_into_one_folder_and_are_served(tmp_path, out, bert):
    toxic = public_data("fast-bert-samples/multi_label_toxic_comments")
    labels, short = (
        (toxic / "labels.csv").read_text().split(),
        {"processes": "2", "epochs": "1", "max_seq_length": "32"},
    )
    write_imdb_job(tmp_path / "imdb", **short)
    files = {"train_file": "train_sample.csv", "val_file": "val_sample.csv", "text_col": "comment_text"}
    channel = write_job(tmp_path / "toxic", short | files | {"label_col": json.dumps(labels), "multi_label": "True"})
    shutil.copytree(toxic, channel, dirs_exist_ok=True)
    for job, expected in (("imdb", ["0", "1"]), ("toxic", labels)):
        shutil.copytree(bert, tmp_path / job / "input/data/model")
        result = train_sh(out, INPUT=tmp_path / job / "input").ok()
        assert "on 2 replicas" in result.stdout and result.stderr == ""
        assert {label for label, _ in served_answer(out / "model", IMAGE)} == set(expected)
    assert read_json(out / "output/data/earlier/1/model/bertsmith.json")["labels"] == ["0", "1"]


def test_the_serving_image_stands_behind_deploy_and_transform(aws, trained, out):
    flags = WHERE | {"env": aws.env, "before": hurry}
    with Hosting(aws, start=partial(in_docker, SERVING_IMAGE)) as hosting:
        assert '"labels":' in run("deploy", trained / "model", name="tickets", **flags).ok().stdout
        run("deploy", "--delete", name="tickets", **flags).ok()
        run("transform", trained / "model", trained / "data/val.csv", out=out / "answers.jsonl", **flags).ok()
        assert hosting.leftovers() == []
    answers = [json.loads(line) for line in (out / "answers.jsonl").read_text().splitlines()]
    expected = predict(trained / "model", trained / "data/val.csv")
    assert [each["scores"] for each in answers] == [pytest.approx(each["scores"], abs=1e-4) for each in expected]


def test_the_pipeline_example_trains_evaluates_and_refuses_a_model_below_its_gate(aws, local_session, data):
    from sagemaker.workflow.pipeline_context import LocalPipelineSession

    build = runpy.run_path(ROOT / "examples/pipeline.py")["build_pipeline"]
    (data / "training_config.json").write_text('{"epochs": 0}')
    aws.client("s3").upload_file(data / "training_config.json", BUCKET, "data/config/training_config.json")
    for name in ("train.csv", "val.csv"):
        aws.client("s3").upload_file(data / name, BUCKET, f"data/{name}")
    session = LocalPipelineSession(local_session.boto_session, default_bucket=BUCKET)
    session.config = local_session.config
    pipeline = build(session, IMAGE, ROLE, f"s3://{BUCKET}/jobs")
    pipeline.create(ROLE)
    places = {"Train": f"s3://{BUCKET}/data/", "Test": f"s3://{BUCKET}/data/val.csv"}
    execution = pipeline.start(places | {"MinScore": 1.1})
    steps = {each["StepName"]: each for each in execution.list_steps()["PipelineExecutionSteps"]}
    assert [steps.get(name, {}).get("StepStatus") for name in ("Train", "Evaluate", "Gate")] == ["Succeeded"] * 3, steps
    assert (
        steps["Gate"]["Metadata"]["Condition"]["Outcome"] is False
        and "below MinScore" in steps["Refuse"]["FailureReason"]
    )


def test_an_entry_point_runs_in_the_image(tmp_path, out, data, bert, local_session):
    (data / "val.csv").unlink()
    (data / "train.csv").write_text((data / "train.csv").read_text().replace("why", "ann@example.com"))
    source = shutil.copytree(ROOT / "examples/script_mode", tmp_path / "code")
    script = {"entry_point": "entry.py", "source_dir": str(source)}
    fit(local_session, out, {"training": data, "model": bert}, 1, script, epochs=1, train_size=0.5)
    texts = (out / "output/data/val_predictions.csv").read_text()
    assert "EMAIL" in texts and "@" not in texts


def test_version_3_of_the_sdk_trains_in_local_mode(tmp_path, data, aws):
    (tmp_path / "work").mkdir()
    example = [ROOT / ".venv-sdk3/bin/python", ROOT / "examples/model_trainer.py"]
    run_cold(IMAGE, ROLE, data, command=example, cwd=tmp_path / "work", env=aws.env).ok()
    assert read_json(tmp_path / "work/model/bertsmith.json")["labels"] == LABELS
    assert read_json(tmp_path / "work/model/model_config.json")["epochs"] == 1
