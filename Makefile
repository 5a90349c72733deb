BIN := .venv/bin
# Runs what follows with the environment that points clients at the test host.
AT_TESTHOST := exports=$$(tools/testhost env) && eval "$$exports" &&
COVERAGE_DATA := $(CURDIR)/build/coverage
COVERAGE := COVERAGE_FILE=$(COVERAGE_DATA)/data $(BIN)/coverage

.PHONY: help demo check coverage test test-fleet test-host test-network test-selftest test-placements test-trainers test-docker test-packages test-upgrade test-k8s test-two-hosts test-layers test-oracle soak bench deb rpm image lock deps agent guest-assets clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-17s%s\n", $$1, $$2 }' Makefile

demo: ## Boot the test host, grade HumanEval in microVMs and find the cheapest density
	@echo "This installs QEMU and build tools with apt (each is named first; it needs root or sudo) and Python"
	@echo "packages into .venv, and keeps about 2 GB of images in $${XDG_CACHE_HOME:-~/.cache}/sandboxd."
	@echo "The test host is left running: 'tools/testhost down' ends it."
	@tools/testhost up
	@$(AT_TESTHOST) tools/demo

check: deps agent guest-assets ## Lint, types and the tests that need no test host
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict sandboxd tools/devtools bpf/loader.py
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile --durations=10 -m "not host and not long"

# Apart from `check`, since tracing slows Python by two thirds.
coverage: deps agent guest-assets ## The tests of `check`, with the lines that their daemons and tools run too, by file; TESTS="..." picks a part
	rm -rf $(COVERAGE_DATA)
	COVERAGE_PROCESS_START=$(CURDIR)/pyproject.toml $(COVERAGE) run -m pytest -m "not host and not long" $(TESTS)
	$(COVERAGE) combine --quiet
	$(COVERAGE) html --quiet --directory $(COVERAGE_DATA)/html
	$(COVERAGE) report

# The test host comes up beside the checks. If that fails, `watch` tries again and says why.
test: deps agent ## `check`, then the tests in the test host; `soak` and the `test-...` targets are apart
	tools/testhost status >/dev/null 2>&1 || { trap 'tools/testhost down' EXIT; trap 'exit 130' INT TERM; }; \
	tools/testhost up >build/testhost.log 2>&1 & $(MAKE) check; checked=$$?; wait; \
	test $$checked = 0 && tools/testhost watch -- $(BIN)/pytest -x --durations=10 -m "host and not long"

test-placements: ## Read every placement back in a test host of eight CPUs, then restore its default shape
	trap 'tools/testhost up --cpus 2 --threads 1' EXIT; \
	tools/testhost up --cpus 8 --threads 2 && $(AT_TESTHOST) $(BIN)/pytest -s tests/host/test_placement.py

test-host: deps agent ## The tests on Firecracker that are too long for `test`
	tools/testhost watch -- $(BIN)/pytest -x -m "host and long" tests/host tests/contract tests/soak/test_bad_neighbours.py

test-network: deps agent ## Host names in policies through forks, pauses, restarts, set-up and E2B; and the example episode
	tools/testhost watch -- $(BIN)/pytest -x tests/host/test_host_names.py

test-selftest: deps agent ## `sandboxctl selftest`, on a sound host and behind a firewall that drops packets
	tools/testhost watch -- $(BIN)/pytest -x tests/host/test_selftest.py

test-fleet: deps agent guest-assets ## Three bubblewrap daemons at full size, while they die and restart; and daemons with workers
	$(BIN)/pytest -s tests/fleet tests/daemon/test_workers.py
	TEST_WORKERS=2 $(BIN)/pytest -m "not host and not long" tests/contract tests/fleet tests/daemon/test_*_front.py

# Their dependencies are large and clash, so each has an environment of its own. Harbor needs Python 3.12.
TRAINERS_PYTHON ?= python3
TRAINER_harbor := 'harbor[e2b]==0.26.0'
TRAINER_verifiers := 'verifiers[e2b]==0.4.0'
TRAINER_inspect := --editable '.[inspect]' mypy

build/trainers/%/installed:
	$(TRAINERS_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "set TRAINERS_PYTHON to Python 3.12 or later")'
	$(TRAINERS_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(TRAINER_$*)
	touch $@

test-trainers: deps agent guest-assets $(foreach name,harbor verifiers inspect,build/trainers/$(name)/installed) ## Harbor, verifiers, Inspect and verl at full size
	build/trainers/inspect/bin/mypy --strict --config-file= --follow-imports=silent sandboxd/inspect_provider.py
	tools/testhost watch -- $(BIN)/pytest tests/trainers

HARNESS_mini-swe-agent := 'mini-swe-agent==2.4.6'
HARNESS_swe-rex := 'swe-rex==1.4.0' aiohttp
HARNESS_swebench := 'swebench==5.0.2'

build/harnesses/%/installed:
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(HARNESS_$*)
	touch $@

# SWE-ReX's server, for the guest's Python.
build/harnesses/swe-rex-server: build/harnesses/swe-rex/installed
	$(<D)/bin/pip install --quiet --python-version 3.11 --only-binary :all: --upgrade --target $@ $(firstword $(HARNESS_swe-rex))

test-docker: deps agent guest-assets $(foreach name,mini-swe-agent swe-rex swebench,build/harnesses/$(name)/installed) build/harnesses/swe-rex-server ## mini-swe-agent, SWE-ReX and swebench, through Docker's API
	tools/testhost watch -- $(BIN)/pytest -m long tests/harnesses tests/contract/test_docker.py tests/host/test_network.py

test-layers: deps ## Compare 200 seeded images, and one of 127 layers, with what umoci unpacks; needs root
	$(BIN)/pytest tests/templates/test_layers_like_umoci.py

soak: deps agent guest-assets ## The soak and the fuzzers at full length; SOAK="-k kills" picks a part
	SOAK_SCALE=50 tools/testhost watch -- $(BIN)/pytest -x -s --timeout 0 tests/soak tests/engine \
		tests/unit/test_agent_fuzz.py tests/unit/test_wire.py $(SOAK)

bench: deps agent guest-assets ## Benchmark this machine's sandboxd if it runs, else the test host's; BENCH="..." passes arguments
	if systemctl is-active --quiet sandboxd 2>/dev/null; then unset SANDBOXD_URL; \
	else tools/testhost up && $(AT_TESTHOST) true; fi && $(BIN)/python -m benchmarks $(BENCH)

deb: deps ## Build sandboxd and sandboxd-guest into dist/
	tools/build deb

rpm: ## Build the same two as rpms, for Amazon Linux 2023, into dist/
	@tools/deps rpm
	tools/build rpm

test-packages: deb rpm guest-assets ## Lint the packages; install the deb, the rpms, a wheel and a git URL, and use each
	@tools/deps linters
	$(BIN)/pytest -m "not host" tests/packages
	tools/testhost watch -- $(BIN)/pytest -x -m host tests/packages

test-upgrade: deps agent ## In the test host, upgrade from the first release's debs under live and saved sandboxes
	tools/testhost up --no-install
	$(BIN)/pytest --timeout 1800 tests/release/test_package.py

image: deps ## Build the container image into dist/, as an OCI archive
	tools/build image

test-k8s: image ## Install the chart on a real control plane, with the test host as its node
	tools/testhost watch -- $(BIN)/pytest -x -s --timeout 3600 tests/k8s

test-two-hosts: image ## A fleet on Firecracker across two test hosts, from the deb and the chart, losing one; TESTS="-k deb" picks a part
	tools/testhost watch -- $(BIN)/pytest -x -s tests/two_hosts $(TESTS)

test-oracle: deps agent guest-assets ## Compare sandboxes and the Docker front with a Docker engine, in the test host
	tools/testhost watch -- $(BIN)/pytest tests/oracle

lock: deps ## Pin the wheels that the packages bundle, anew
	tools/build lock

deps: ## Install the system packages and .venv
	@tools/deps

agent: deps ## Build the guest agent into build/
	$(MAKE) -C guest

guest-assets: deps ## Build the guest kernel and root files, linked at build/guest/
	tools/build guest-assets

clean: ## Remove what was built in this checkout, except .venv
	rm -rf build dist .*_cache .hypothesis
