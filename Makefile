# Windows builds only archives, and separates PATH in another way.
ifneq ($(OS),Windows_NT)
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin
endif

CHART := charts/webhook-guard
export VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# Where a release's image and files will be. The chart, install.yaml and the krew manifest name them.
export REPOSITORY ?= webhook-guard
export PROJECT_URL ?= https://example.com/webhook-guard
IMAGE ?= $(REPOSITORY):$(VERSION)
# Most tests wait more than they work.
THREADS ?= $(shell echo $$((2 * $$(nproc))))
HOST = $(shell rustc --print host-tuple)

# The apiservers then spend memory instead of CPU on garbage.
test test-1.30 e2e: export GOGC := 400

.PHONY: test test-1.30 e2e lint image dist archives assemble publish tools soak bench mutants

# Everything but the tests on real nodes, which need root.
test: tools
	cargo test --locked --no-fail-fast -- --include-ignored --skip nodes:: --test-threads $(THREADS)

# The same, on the oldest Kubernetes that has matchConditions for good.
test-1.30:
	@tests/tools.sh 1.30
	PATH="$(CURDIR)/.tools-1.30/bin:$$PATH" cargo test --locked --no-fail-fast --test suite -- --include-ignored --skip nodes:: --test-threads $(THREADS)

# The incidents on real kubelets. ONLY=NAME picks some; the logs stay in target/e2e.
e2e: tools
	@tests/suite/nodes/machine.sh check
	$(MAKE) image dist REPOSITORY=webhook-guard IMAGE=webhook-guard:$(VERSION) TARGETS=$(HOST)
	cargo test --locked --test suite -- --ignored --test-threads 3 nodes::$(ONLY)

lint: tools
	cargo fmt --check
	cargo clippy --locked --all-targets -- --deny warnings
	cargo fetch --locked
	cargo deny --frozen check bans licenses sources
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	actionlint .github/workflows/*.yaml
	ruff check --no-cache tests
	opa check --strict tests/suite/support/opa.rego
	helm lint --strict $(CHART)
	helm lint --strict $(CHART) --set 'protect[0].name=example'
	helm lint --strict $(CHART) --values tests/suite/shipping/every_value.yaml
	promtool check rules --lint-fatal $(CHART)/files/alerts.yaml

# As an archive for `docker load` or `ctr images import`.
image:
	.ci/build.sh
	.ci/image.sh target/$(HOST)/dist/webhook-guard $(if $(filter x86_64-%,$(HOST)),amd64,arm64) $(IMAGE) target/image/webhook-guard.tar

# All that a release holds, in dist/. The release workflow runs its two halves on different machines.
dist:
	rm -rf dist
	$(MAKE) archives
	$(MAKE) assemble

archives:
	bash .ci/dist.sh archives $(TARGETS)

assemble:
	@command -v helm >/dev/null || tests/tools.sh
	.ci/dist.sh assemble

publish:
	.ci/dist.sh publish $(CHARTS)

tools:
	@tests/tools.sh

# The long form of the tests under fire.
soak: tools
	SOAK_SECONDS=$${SOAK_SECONDS:-1800} cargo test --locked --test suite -- --include-ignored --nocapture fire::

# Measures the image's build. ONLY=NAME picks one.
bench: tools
	.ci/build.sh
	WEBHOOK_GUARD_BINARY=$(CURDIR)/target/$(HOST)/dist/webhook-guard cargo bench --locked $(if $(ONLY),--bench $(ONLY))

# Fails if the unit tests miss a change to the code that decides; see .cargo/mutants.toml.
mutants:
	@cargo mutants --version >/dev/null 2>&1 || { echo "make mutants needs cargo-mutants; run 'cargo install --locked cargo-mutants'" >&2; exit 2; }
	cargo mutants
