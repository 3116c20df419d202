PYTHON ?= python3
# Debian builds its Python with PGO, as Docker's image and python.org do. pyenv's is an eighth slower.
BENCH_PYTHON ?= /usr/bin/python3
BIN := .venv/bin
BENCH := build/bench-venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# With COMPILED=1, the tests, the simulation, the chaos run and bench-features run on the compiled build.
BUILD := $(if $(COMPILED),build/compiled/.ready)
ON_BUILD := PYTHONPATH=$(if $(COMPILED),$(CURDIR)/build/compiled:)$(CURDIR) $(BIN)/python -P
PYTEST := $(ON_BUILD) -m pytest --quiet --numprocesses 3 --override-ini pythonpath=
REDIS := redis-server redis-sentinel
POSTGRES := initdb:postgresql
PARTITIONS := nft:nftables ip:iproute2
GO_AND_LARAVEL := go:golang-go /usr/share/gocode/src/github.com/lib/pq:golang-github-lib-pq-dev \
	/usr/share/gocode/src/github.com/go-sql-driver/mysql:golang-github-go-sql-driver-mysql-dev php-fpm8.2:php8.2-fpm \
	/usr/share/php/Illuminate/Foundation:php-laravel-framework /usr/share/php8.2-pgsql:php8.2-pgsql \
	/usr/share/php8.2-mysql:php8.2-mysql
BENCH_PROGRAMS := $(REDIS) $(POSTGRES) nginx:nginx-light wrk taskset:util-linux \
	/usr/lib/nginx/modules/ngx_http_echo_module.so:libnginx-mod-http-echo

.PHONY: run wheel test test-all test-slow test-long lint format docs simulate chaos backlog ride-out endurance bench bench-features bench-fleet bench-stores tools pins

run: .venv/.run  ## The demo, or with UPSTREAM=http://... your own API
	$(BIN)/oncegate $(if $(UPSTREAM),run --upstream '$(UPSTREAM)',demo) $(ARGS)

wheel: build/compiled/.ready  ## The compiled wheel, in dist/

# It is built from the sdist, so that no compiled module lands in the checkout.
build/compiled/.ready: pyproject.toml $(shell find gateway -type f -not -name '*.pyc') | .venv/.dev
	@scripts/need gcc $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h:python3-dev
	rm -rf dist $(@D)
	HATCH_BUILD_HOOKS_ENABLE=1 PIP_CONSTRAINT=$(CURDIR)/constraints.txt $(BIN)/python -m build --quiet .
	$(BIN)/python -m zipfile --extract dist/*.whl $(@D)
	@touch $@

test: .venv/.dev $(BUILD)  ## The quick tests, which need only Redis
	@scripts/need redis-server
	$(PYTEST) -m quick $(ARGS)

test-slow: .venv/.dev $(BUILD) tools  ## The others that CI runs
	$(PYTEST) -m 'not quick and not long' $(ARGS)

test-long: .venv/.dev $(BUILD) tools
	$(PYTEST) -m long $(ARGS)

test-all: .venv/.dev $(BUILD) tools
	$(PYTEST) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.dev  ## Rewrites what is generated from the settings and the alerts
	$(BIN)/oncegate schema > config/schema.json
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.prometheus_rule

simulate: .venv/.dev $(BUILD)  ## The real engine in virtual time, on 100,000 seeds
	$(ON_BUILD) -m tests.simulation $(ARGS)

chaos: .venv/.dev $(BUILD)
	@scripts/need $(REDIS) $(POSTGRES) $(PARTITIONS)
	$(ON_BUILD) -m tests.chaos $(ARGS)

backlog: .venv/.dev  ## 100,000 unknown keys settle while new ones are served
	@scripts/need $(REDIS)
	$(BIN)/python -m bench.backlog $(ARGS)

ride-out: .venv/.dev tools  ## What clients see of an API that is killed, restarted or away
	$(BIN)/python -m bench.riding_out

endurance: .venv/.dev  ## One worker under a memory cap; needs root, for the cgroup
	$(BIN)/python -m bench.endurance

bench: $(BENCH)/.ready build/compiled/.ready
	@scripts/need $(BENCH_PROGRAMS) node:nodejs npm
	$(BENCH)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target bench/peers/.python \
		--requirement bench/peers/requirements.txt
	npm ci --silent --prefix bench/peers
	$(BENCH)/python -m bench $(ARGS)

bench-features: $(BENCH)/.ready $(BUILD)  ## Each feature beside a small new key. ARGS=MCP picks some.
	@scripts/need $(BENCH_PROGRAMS)
	$(BENCH)/python -m bench.features $(if $(COMPILED),--build build/compiled) $(ARGS)

bench-fleet: $(BENCH)/.ready  ## What payments notice of a large reload, and of a search of ten million keys
	@scripts/need $(REDIS)
	$(BENCH)/python -m bench.fleet $(ARGS)

bench-stores: $(BENCH)/.ready  ## Round trips, room, idling, a full PostgreSQL and a lost standby
	@scripts/need $(BENCH_PROGRAMS)
	$(BENCH)/python -m bench.stores $(ARGS)

$(BENCH)/.ready: pyproject.toml constraints.txt
	@$(BENCH_PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/need ensurepip:python3-venv
	$(BENCH_PYTHON) -m venv --clear $(dir $(BENCH))
	$(BENCH)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

tools: build/mcp-1/.ready build/mcp-2/.ready
	@scripts/need $(REDIS) ps:procps curl git nginx:nginx-light promtool:prometheus chromium chromedriver:chromium-driver \
		$(POSTGRES) $(PARTITIONS) pgbouncer node:nodejs npm haproxy caddy varnishd:varnish apache2:apache2-bin \
		mariadbd:mariadb-server-core my_print_defaults:mariadb-client-core php:php-cli puma rails:ruby-railties \
		kubectl:kubernetes-client $(GO_AND_LARAVEL)
	@ruby -e '%w[activerecord activejob delayed_job_active_record pg].each { |name| gem name }' 2>/dev/null \
		|| scripts/need ruby-activerecord ruby-activejob ruby-delayed-job-active-record ruby-pg
	@test tests/apps/node_modules/.ready -nt tests/apps/package-lock.json \
		|| { npm ci --silent --prefix tests/apps && touch tests/apps/node_modules/.ready; }

# The two major versions of the MCP SDK share a name, so each has a venv.
build/mcp-%/.ready: tests/apps/mcp-%.txt
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/need ensurepip:python3-venv
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

pins:  ## Moves every pin to its newest allowed version
	rm -rf .venv && $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --editable '.[dev]'
	@# httpbin wants another greenlet on each Python.
	$(BIN)/pip freeze --exclude-editable --exclude greenlet > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Oncegate needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/need ensurepip:python3-venv
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.run
