export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: test lint tools bench

# Everything but the tests on real nodes, which need root.
test: tools
	cargo test --locked --no-fail-fast -- --include-ignored --skip nodes::

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- --deny warnings
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck

tools:
	@tests/tools.sh

bench: tools
	cargo bench --locked
