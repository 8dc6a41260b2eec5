import shlex

import pytest

from simspt.support.masking import masked, masked_line

# In each, HUSH stands where the secret goes.
LEAKS = [
    "env API_KEY=HUSH ./app",
    "env PGPASSWORD=HUSH HF_TOKEN=HUSH SSHPASS=HUSH AWS_SECRET_ACCESS_KEY=HUSH ./app",
    "mpirun -x DB_PASS=HUSH -np 2 ./app --token=HUSH",
    "mpirun -genv DB_PWD HUSH -env apiKey HUSH --mca db_password HUSH ./app",
    "srun --export=ALL,WANDB_API_KEY=HUSH,OMP_NUM_THREADS=2 ./app",
    "docker run -e GITHUB_PAT=HUSH --env=AUTH=HUSH ./app",
    "./app --password HUSH --api-key HUSH -token HUSH",
    "./app -Ddb.password=HUSH --set train.accessToken=HUSH",
    "./app postgres://ann:HUSH@db/runs 'https://host/x?a=1&sig=HUSH&b=2'",
    "./app -u ann:HUSH -H 'Authorization: Bearer HUSH' -H 'X-Api-Key: HUSH'",
    """./app '{"n": 4, "client_secret": "HUSH"}'""",
    "sh -c 'TOKEN=HUSH ./app --password HUSH; export DB_PASS=\"HUSH\"; ./app'",
    "./app --use-auth-token HUSH --proxy me:HUSH@proxy:8080",
    "sshpass -p HUSH ssh node ./app",
    "ssh node 'cd run && ./app --token HUSH'",
    """bash -lc "sh -c 'env MY_SECRET=HUSH ./app'" """,
]


@pytest.mark.parametrize("line", LEAKS)
@pytest.mark.parametrize("secret", ["hunter2", "1234", "q8/Zx+Vw==", "zz@zz"])
def test_no_part_of_a_secret_is_left(line, secret):
    line = line.replace("HUSH", secret)
    for shown in (" ".join(masked(shlex.split(line))), masked_line(line)):
        assert secret[:2] not in shown
        assert secret[-2:] not in shown
        assert "./app" in shown


def test_a_secret_may_hold_spaces_and_separators():
    assert masked(["env", "DB_PASS=a b,c=d;e", "./app"]) == ["env", "DB_PASS=***", "./app"]
    assert masked(["--export=ALL,TOKEN=a b,c,N=2"]) == ["--export=ALL,TOKEN=***,N=2"]
    assert masked_line("DB_PASS='a b' ./app  -n 4") == "DB_PASS=*** ./app  -n 4"


@pytest.mark.parametrize("token", ["ghp_" + "a1" * 18, "hf_" + "aB" * 17, "eyJhbG.eyJzdW.c2ln"])
def test_a_token_is_known_by_its_shape_under_any_name(token):
    assert masked(["./app", token, f"X={token}"]) == ["./app", "***", "X=***"]


@pytest.mark.parametrize(
    "line",
    [
        "env OMP_NUM_THREADS=2 PWD=/work MONKEY=1 mpirun -np 4 -x API_KEY ./app -in in.melt",
        "./app --passes 3 --max-tokens=512 --key-size 4096 --token-file t.txt --keys=1000",
        "./app --no-auth in.txt --author ann --bypass=1 hf_hub_cache https://host:8080/a@b",
        "env I_MPI_PIN=1 I_MPI_PIN_DOMAIN=core UCX_IB_PKEY=0x8 srun -p gpu ./app -pin on",
        "lmp -var sig 3.4 --pw-cutoff 40 --num-keys 1000 --pin-memory data/ --two-pass in.dat",
        "run --auth ./app --sort-key time --eos-token 2 image:1.0@sha256:ab12",
        "bash -c 'TOKEN=$(cat token.txt) ./app --password \"$PASS\"'",
        "mpirun --mca btl self,vader --mca pml ob1 --map-by ppr:1:node:pe=2 ./app",
        "sh -c 'cd \"my run\"  && ./app > out; echo $?'",
    ],
)
def test_an_ordinary_command_stays_as_it_is(line):
    assert masked(shlex.split(line)) == shlex.split(line)
    assert masked_line(line) == line


@pytest.mark.parametrize("line", LEAKS)
def test_masking_twice_changes_nothing_more(line):
    once = masked(shlex.split(line))
    assert masked(once) == once
