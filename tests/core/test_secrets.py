import shlex

import pytest

from memfit.core.secrets import Secrets

HUB_TOKEN = "hf_" + "Ab1" * 11
RANDOM = "0a1b2c3d" * 5


@pytest.mark.parametrize(
    "command",
    [
        "HF_TOKEN=@ WANDB_API_KEY=@ AWS_SECRET_ACCESS_KEY=@ PGPASSWORD=@ DB_PASS=@ python train.py",
        "train.py --hub_token @ --hub-token=@ --token @ -password @ --apiKey @ --use_auth_token @ --client-secret @",
        "train.py +logger.wandb.api_key=@ ++hf.token=@ --set auth.password=@ --db.pwd @",
        "WANDB_KEY=@ OPENAI_KEY=@ train.py --wandb-key=@ --hf_key @ wandb.key=@",
        "train.py --model_args pretrained=gpt2,token=@,dtype=half",
        """train.py --options '{"token": "@", "split": "train"}' --header 'Authorization: Bearer @'""",
        "train.py --data 'https://host/x?sig=@&X-Amz-Signature=@&access_token=@&v=2' https://@@host/repo.git",
        """python -c 'login(token="@")'""",
    ],
)
@pytest.mark.parametrize("secret", ["hunter22", RANDOM])
def test_a_secret_is_told_by_its_name_or_place(command, secret):
    typed, shown = (
        shlex.split(command.replace("@", value).replace(value * 2, f"{value}@")) for value in (secret, "***")
    )
    secrets = Secrets(typed)
    assert secrets.words == shown
    assert secrets.hide(f"401 for {secret}.") == "401 for ***."


@pytest.mark.parametrize(
    ("word", "shown"),
    [
        (HUB_TOKEN, "***"),
        (f"--x={HUB_TOKEN}", "--x=***"),
        ("sk-proj-" + RANDOM, "***"),
        ("ghp_" + RANDOM, "***"),
        (f"WANDB_KEY={RANDOM}", "WANDB_KEY=***"),
        ("postgres://me:p@ss@db:5432/runs", "postgres://***@db:5432/runs"),
        ("s3://id:a/b+c@bucket/key", "s3://***@bucket/key"),
        ("PASSWORD=a b,c", "PASSWORD=***"),
        ("--key=sekretCCC333", "--key=***"),
        ("TOKEN=ab", "TOKEN=***"),
    ],
)
def test_a_secret_is_told_by_its_form(word, shown):
    assert Secrets([word]).words == [shown]


def test_what_only_sounds_like_one_is_kept():
    words = shlex.split(
        f"TOKENIZERS_PARALLELISM=false train.py --tokenizer gpt2 --max_new_tokens 512 --eos_token '</s>' --text_key "
        f"question --revision {RANDOM} --use_auth_token True --use_token --lr 3 hf://datasets/me/rows@main http://h:80/a@b"
    )
    assert Secrets(words).words == words
    code = "token = sample(logits); best = max(rows, key='loss'); pad_token='[PAD]'"
    assert Secrets().hide(code) == code


def test_the_environments_secrets_are_hidden_and_our_own_words_are_not(monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "training")
    assert Secrets().hide_in({"training": ["no login with training"]}) == {"training": ["no login with ***"]}
