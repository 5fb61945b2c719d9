#!/usr/bin/env bash
# bash run_all.sh demo           the whole method on the bundled data
# bash run_all.sh test           lint, types and tests
# bash run_all.sh baselines      every recipe on the same shots
# bash run_all.sh table2 plus    the tables that you name, into runs/report.md
# bash run_all.sh                the demo, then every table of the paper
#
# Finished runs are skipped, so after a kill or a failure just run it again. On several GPUs or machines:
#   bash run_all.sh setup && .venv/bin/torchrun --nproc-per-node 8 --no-python bash run_all.sh
set -euo pipefail
cd "$(dirname "$0")"

: "${DATA_ROOT:=data}" "${OUT:=runs}" "${SEEDS:=1 2 3}"
: "${FLAGS:=}"                                                        # more flags for every training
BACKBONES=${BACKBONE:-ulip2 ulip}                                     # Tables 2 to 4 compare both
: "${BACKBONE:=ulip2}"
ABLATE=${DATA:-sonn_pb}                                               # DATA=modelnet40 runs everything on one set
: "${DATA:=modelnet40 sonn_pb sonn_bg sonn_only shapenet}"
: "${CORRUPTED:=modelnet_c_}"                                         # or modelnet40+ for our own corruptions
CORRUPTIONS="add_global add_local dropout_global dropout_local rotate scale jitter"
ALL="--protocol all-classes"

# run ROW COLUMN FLAGS... [then FLAGS...]: one cell of a table. The flags after `then` change only how it is tested.
run() {
  for seed in $SEEDS; do
    local line=("$table" "$1" "$2" --backbone "$BACKBONE" --data-root "$DATA_ROOT" --seed "$seed" $FLAGS "${@:3}")
    (IFS=$'\t' && echo "${line[*]}")
  done
}
ablate() { run "$1" "$2" --data "$ABLATE" "${@:3}"; }

table2() { for b in $BACKBONES; do for d in $DATA; do run "$b" "$d" --backbone "$b" --data "$d"; done; done; }
table3() {
  for b in $BACKBONES; do
    run "$b" source --backbone "$b" --data shapenet $ALL
    for d in modelnet40 sonn_pb sonn_bg sonn_only omni3d; do run "$b" $d --backbone "$b" --data shapenet $ALL then --data $d; done
  done
}
table4() { # The paper keeps the first 1,024 points, which cuts every added one. The whole cloud is reported too.
  for b in $BACKBONES; do
    run "$b" clean --backbone "$b" --data modelnet40 $ALL
    for c in $CORRUPTIONS; do
      run "$b" $c --backbone "$b" --data modelnet40 $ALL then --data $CORRUPTED$c
      whole=$([[ $c == add_* ]] && echo 2048 || echo 1024)
      run "$b, whole cloud" $c --backbone "$b" --data modelnet40 $ALL then --data $CORRUPTED$c --points $whole
    done
  done
}
table5() {
  for s in m s scannet; do for t in m s scannet; do
    [ $s = $t ] && continue
    run upright "$s to $t" --data pointda_$s then --data pointda_$t
    run "Point-PRC's axes" "$s to $t" --data pointda_$s --peer-axes then --data pointda_$t
  done; done
}
table6() {
  for d in only bg pb; do
    run upright "mn11 to $d" --data mn11 then --data sonn_${d}_11
    run "Point-PRC's axes" "mn11 to $d" --data mn11 --peer-axes then --data sonn_${d}_11
    for axes in upright "Point-PRC's axes"; do run "$axes" "sn9 to $d" --data sn9 then --data sonn_${d}_9; done
  done
}
table7() {
  for d in $DATA; do for p in base-to-new all-classes; do for k in 1 2 4 8 16; do
    run "$d, $p" $k --data "$d" --protocol $p --shots $k
  done; done; done
}
table8() { for d in $DATA; do run "$BACKBONE" "$d" --data "$d"; done; }
table11() { # PA: point augmentation, TS: text synonyms, VG: vision guidance, TA: test-time augmentation
  for pa in PA ""; do for ts in TS ""; do for vg in VG ""; do for ta in TA ""; do
    on=$(echo $pa $ts $vg $ta)
    ablate "${on:-none}" "" $([ $pa ] || echo --views 0) $([ $ts ] || echo --prompts template) \
      $([ $vg ] || echo --alpha 0) then $([ $ta ] || echo --test-views 1)
  done; done; done; done
}
table12() { for blocks in last late middle early all; do ablate $blocks "" --tune $blocks; done; }
table13() {
  ablate "one view, one prompt" "" then --test-views 1 --prompts-per-class 1
  ablate "one view" "" then --test-views 1
  ablate "mean of 5 views, one prompt" "" then --aggregate mean --top 5 --prompts-per-class 1
  ablate "mean of 5 views" "" then --aggregate mean --top 5
  ablate "vote of the top 3" ""
}
table14() { # PROMPTS lists more files, such as those that prompts/generate.py writes
  for source in shipped template ${PROMPTS:-}; do ablate "$source" "" --prompts "$source"; done
}
table16() { for r in 1 2 3 4 5; do ablate $r "" --renders $r; done; }
table17() { for a in 0.5 1.0 1.5; do ablate $a "" --alpha $a; done; }
table18() {
  ablate "no LoRA, last block" ""
  for r in 4 8 12; do ablate "rank $r" mlp --tune all --lora-rank $r; done
  for on in attention both; do ablate "rank 8" $on --tune all --lora-rank 8 --lora-on $on; done
}
table19() { for d in modelnet40 $ABLATE; do run "views redrawn" $d --data $d --no-views-once; run "views drawn once" $d --data $d --views-once; done | awk '!seen[$0]++'; }
table20() {
  run upright source --data shapenet $ALL
  run upright lvis --data shapenet $ALL then --data lvis
  run "Point-PRC's axes" lvis --data shapenet $ALL then --data lvis --peer-axes
}
figure3() {
  for k in 1 2 4 8 16 32; do ablate "views in training" $k --views $k; ablate "views at test" $k then --test-views $k; done
  for q in 1 2 4 7; do ablate "prompts in training" $q --prompts-per-class $q then --prompts-per-class 7; ablate "prompts at test" $q then --prompts-per-class $q; done
}
plus() { # Our recipe against the paper's, then without each of its ideas
  for r in paper plus; do
    for d in $DATA; do
      run $r "$d" --data "$d" --recipe $r
      for k in 1 4 16; do run $r "$d, all classes, $k-shot" --data "$d" --recipe $r $ALL --shots $k; done
    done
    for c in $CORRUPTIONS; do run $r $c --data modelnet40 --recipe $r $ALL then --data $CORRUPTED$c; done
  done
  for p in base-to-new all-classes; do
    ablate "plus, no distillation" $p --recipe plus --protocol $p --distill 0
    ablate "plus, no head" $p --recipe plus --protocol $p --head 0
    ablate "plus, the paper's vote" $p --recipe plus --protocol $p then --test-views 5 --top 3 --aggregate vote
  done
}
baselines() { for r in probe cache prompt point-prc paper plus; do for d in $DATA; do run $r "$d" --data "$d" --recipe $r; done; done; }
table9() { table=table8 table8; }
table10() { table=table11 table11; }
table21() { table=table13 table13; }
PAPER="table2 table3 table4 table5 table6 table7 table8 table11 table12 table13 table14 table16 table17 table18 table19 table20 figure3"

setup() { # Set PYTHON to use an environment of your own instead.
  [ -z "${PYTHON:-}" ] || return 0
  PYTHON=.venv/bin/python
  local version uv
  version=$(<.python-version)
  if ! { [[ $($PYTHON -V) == "Python $version."* ]] && { $PYTHON -m pip -V || $PYTHON -m ensurepip; }; } &>/dev/null &&
    ! "python$version" -m venv --clear .venv &>/dev/null; then
    echo "python$version cannot make .venv here, so uv will find or download one that can." >&2
    if ! uv=$(command -v uv); then
      uv=$(mktemp -d)/bin/uv
      trap "rm -rf '${uv%/bin/uv}'" EXIT
      (cd "${uv%/bin/uv}" && python3 -m venv . && bin/python -m pip install --quiet uv) # away from .python-version, which pyenv obeys
    fi
    "$uv" venv --quiet --clear --seed --python "$version" .venv
  fi
  cmp -s pyproject.toml ".venv/installed$1" && return 0
  echo "Installing the libraries into .venv. The first time, that takes a few minutes." >&2
  $PYTHON -m pip install --quiet --editable ".$1"
  cp pyproject.toml ".venv/installed$1"
}
demo() { "$PYTHON" -m refine3d.demo.tour; }
tables() {
  for table in "$@"; do [[ " $PAPER baselines plus table9 table10 table21 " == *" $table "* ]] || { echo "error: no table $table. There are: demo test $PAPER baselines plus" >&2; exit 2; }; done
  for table in "$@"; do $table; done | "$PYTHON" refine3d.py sweep --out "$OUT" ${YES:+--yes}
}

case "${1:-}" in
  setup) setup "" ;;
  demo) setup ""; demo ;;
  test) setup "[test]"; for tool in "ruff check" "ruff format --check" mypy "pytest -n auto --maxprocesses 4"; do "$PYTHON" -m $tool; done ;;
  "") setup ""; [ "${RANK:-0}" != 0 ] || demo; tables $PAPER ;;
  *) setup ""; tables "$@" ;;
esac
