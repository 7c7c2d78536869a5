# Short names for what CMake and CTest do. docs/testing.md describes the tests and benchmarks.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
PYTHON ?= /usr/bin/python3
# Which tiers of packages/*.txt `make deps` installs.
TIERS ?= build test bench
FUZZ_SECONDS ?= 20

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all deps demo test test-ci test-all bench fuzz lint install clean help

# $(call compile,DIRECTORY,CMAKE OPTIONS,BUILD OPTIONS)
define compile
@command -v cmake >/dev/null || { echo "cmake is missing: run 'make deps' first" >&2; exit 1; }
@cmake -S . -B "$(1)" --log-level=WARNING $(2) $(CMAKE_FLAGS) >/dev/null
@MAKEFLAGS=--no-print-directory cmake --build "$(1)" --parallel $(JOBS) $(3)
endef

# Tests that each have a network namespace spend much of their time waiting, and can run side by side.
test_jobs = $(if $(VERBENA_TEST_NO_NAMESPACES),1,$(shell unshare -Urn true 2>/dev/null && echo 3 || echo 1))

# $(call run_tests,TIER): what was skipped, and why, comes last.
define run_tests
$(call compile,$(BUILD),-DVERBENA_TESTS=ON -DVERBENA_PYTHON=$(PYTHON))
@rm -f "$(BUILD)"/skipped-*.txt
@PYTEST_ADDOPTS="--tier $(1) $$PYTEST_ADDOPTS" \
	ctest --test-dir "$(BUILD)" -j $(test_jobs) --output-on-failure --no-tests=error $(CTEST_FLAGS); \
	status=$$?; cat "$(BUILD)"/skipped-*.txt 2>/dev/null; exit $$status
endef

all:
	$(call compile,$(BUILD))

deps:
	@packages/install $(TIERS)

demo:
	@packages/install --or-continue build
	$(call compile,$(BUILD))
	@"$(BUILD)/verbena" demo

test:
	@packages/install --or-continue build test
	$(call run_tests,test)

test-ci:
	@packages/install --or-continue build test ci
	$(call run_tests,ci)

test-all:
	@packages/install --or-continue build test ci all
	$(call run_tests,all)

bench:
	@packages/install --or-continue build test bench
	$(call compile,$(BUILD),-DVERBENA_TESTS=ON)
	@VERBENA_TEST_BUILD="$(BUILD)" $(PYTHON) bench/main.py $(AREA) \
		$(if $(PAIRS),--pairs $(PAIRS)) $(if $(ONLY),--only '$(ONLY)')

fuzz:
	$(call compile,$(BUILD)-fuzz,-DCMAKE_C_COMPILER=clang -DVERBENA_TESTS=ON -DVERBENA_FUZZ=ON \
		"-DVERBENA_SANITIZE=address$(comma)undefined",--target fuzzers)
	@tests/fuzz/run "$(BUILD)-fuzz" $(FUZZ_SECONDS) $(TARGET)

lint:
	$(call compile,$(BUILD),-DVERBENA_TESTS=ON)
	@PYTHON=$(PYTHON) .ci/lint "$(BUILD)"

install: all
	@cmake --install "$(BUILD)" --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

clean:
	rm -rf "$(BUILD)" "$(BUILD)-asan" "$(BUILD)-tsan" "$(BUILD)-fuzz"

help:
	@echo "make            build $(BUILD)/verbena"
	@echo "make deps       install the missing packages [TIERS='$(TIERS)']"
	@echo "make demo       build, and move data between two processes"
	@echo "make test       the tests that need no privilege"
	@echo "make test-ci    those, the lab and real applications (needs root)"
	@echo "make test-all   those, and the slow suites"
	@echo "make bench      the benchmarks [AREA=device] [ONLY=REGEX] [PAIRS=5]"
	@echo "make fuzz       the fuzz targets [TARGET=NAME] [FUZZ_SECONDS=$(FUZZ_SECONDS)]"
	@echo "make lint       the formatter's check and the linters"
	@echo "make install    install [PREFIX=$(PREFIX)] [DESTDIR=DIR]"
	@echo "make deb        Debian packages, in $(BUILD)/packages"
	@echo "make dist       a tarball that needs only glibc, in $(BUILD)/packages"
	@echo "make clean      remove what was built"

comma := ,
-include packaging/*.mk
