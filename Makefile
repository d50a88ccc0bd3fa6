PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-all test-servers test-3.14 lint bench drill servers

# Debian ships Python without the part that makes virtual environments.
define make-venv
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || sh scripts/apt-install python3-venv \
		|| { echo "Python cannot make a virtual environment: sudo apt-get install python3-venv"; exit 1; }
	$(PYTHON) -m venv $(@D)
endef

.venv-demo/ready: pyproject.toml
	$(make-venv)
	$(@D)/bin/python $(PIP_INSTALL) --constraint requirements-dev.txt --editable '.[all]'
	@touch $@

.venv/ready: pyproject.toml requirements-dev.txt
	$(make-venv)
	$(@D)/bin/python $(PIP_INSTALL) --requirement requirements-dev.txt --editable '.[all]'
	@touch $@

.venv/peers: .venv/ready benchmarks/requirements.txt
	$(@D)/bin/python $(PIP_INSTALL) --requirement benchmarks/requirements.txt
	@touch $@

# For another store: make demo STORE=postgresql://user@host/database
demo: .venv-demo/ready
	@.venv-demo/bin/onceward demo $(if $(STORE),--store "$$STORE")

servers:
	@sh scripts/install-servers

# Hundreds of tests start a Python, and under PYTHONDONTWRITEBYTECODE each would compile the source.
test: .venv/ready servers
	@.venv/bin/python -m compileall -q src drill tests
	.venv/bin/pytest -n 3 --dist worksteal -q

test-all: .venv/ready servers
	@command -v node >/dev/null || sh scripts/apt-install nodejs || true
	@sh scripts/install-opensearch || true
	@PYTHON=$(PYTHON) sh scripts/install-flink || true
	.venv/bin/pytest -n 3 --dist worksteal -q --thorough
	@$(MAKE) --no-print-directory test-servers
	@$(MAKE) --no-print-directory test-3.14

# The suites that depend on a server's behaviour, on each of conda-forge's servers. For only some:
# make test-servers SERVERS='mysql-9 valkey-9'
SERVERS = mysql-9 mysql-8 postgresql-18 valkey-9 redis-8 redis-6 rabbitmq-4

test-servers: .venv/ready servers
	@failed=; for name in $(SERVERS); do \
		sh scripts/install-conda-server $$name || { echo "Skipped $$name: not installed"; continue; }; \
		echo "Testing on $$name"; \
		ONCEWARD_TEST_SERVERS=$$name .venv/bin/python -m pytest -n 3 --dist worksteal -q \
			-p tests.support.contracts || failed="$$failed $$name"; \
	done; [ -z "$$failed" ] || { echo "Failed on$$failed"; exit 1; }

test-3.14: servers
	@sh scripts/install-python-3.14
	.venv-3.14/bin/python -m pytest -n 3 --dist worksteal -q

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

# For a shorter one: make drill ARGS='--orders 5000 --kills 20'
drill: .venv/ready servers
	.venv/bin/python -m drill $(ARGS)

bench: .venv/peers servers
	@command -v etcd >/dev/null || sh scripts/apt-install etcd-server || true
	.venv/bin/python -m benchmarks
	.venv/bin/python -m benchmarks.check_peers
