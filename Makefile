PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TESTING := .venv/.testing
VLLM_ENV ?= .venv/vllm

.PHONY: install demo test test-clients test-cluster test-vllm lint

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/draftloop demo

# The tests' models are tiny: a second thread would only get in the other worker's way.
test: $(TESTING)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Real SDKs, LangChain, guidellm, lm-eval and Prometheus on the endpoint, and Chromium on the report.
test-clients: .venv/.clients
	OMP_NUM_THREADS=1 $(BIN)/pytest -m clients

.venv/.clients: $(INSTALLED) scripts/install_clients.sh
	sh scripts/install_clients.sh
	touch $@

# Two Ray nodes, S3, PostgreSQL and kube-apiserver, in a namespace whose only network is loopback.
test-cluster: .venv/.cluster
	PATH="$(CURDIR)/.venv/bin:$$PATH:$(CURDIR)/.venv/cluster/bin" OMP_NUM_THREADS=1 \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec pytest -m cluster $(ONLY)'

.venv/.cluster: $(INSTALLED) scripts/install_cluster.sh
	sh scripts/install_cluster.sh
	touch $@

# The real vLLM on the CPU, likewise on loopback. It has an environment of its own: VLLM_ENV.
test-vllm: $(INSTALLED)
	sh scripts/install_vllm.sh "$(VLLM_ENV)"
	VLLM_ENV="$(abspath $(VLLM_ENV))" HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec $(BIN)/pytest -m vllm $(ONLY)'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml scripts/install.sh
	PYTHON=$(PYTHON) sh scripts/install.sh
	touch $@

# speculators would replace torch and datasets, so it goes in a folder of its own.
$(TESTING): $(INSTALLED)
	$(BIN)/pip install --quiet --quiet --editable '.[triton]'
	$(BIN)/pip install --quiet --quiet --upgrade --no-deps --target .venv/peers \
		speculators==0.9.0 hs-connectors==0.9.0 loguru pydantic-settings
	touch $@
