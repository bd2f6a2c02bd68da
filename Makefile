# A thin front for CMake. Each target first installs what it needs and is missing (scripts/setup.sh).

MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= In two sentences, what is an ingot?
PORT ?= 8080
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
FUZZ_SECONDS ?= 600

JOBS := $(shell getconf _NPROCESSORS_ONLN)
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ingot-dev
PYTHON_TOOLS := $(TOOLS)/venv/bin
C_FILES = $(shell find bench examples include src tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Without this folder, which only the tests and the packages install, a build takes the system's glslc.
WITH_SDK = VULKAN_SDK="$${VULKAN_SDK:-$(TOOLS)/vulkan}"
configure = $(WITH_SDK) cmake -S . -B $(1) -G Ninja --log-level=WARNING $(CMAKE_FLAGS) $(2)

# The shell reads these from the environment, so that quotes in them stay text.
export MODEL PROMPT PORT PREFIX DESTDIR
# Without its bytecode, torch takes half a minute to import, each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: all run test gpu arm macos sanitize fuzz lint format install uninstall package clean

all:
	@scripts/setup.sh build
	$(call configure,build)
	cmake --build build --target program

run: all
	build/ingot run "$$MODEL" -p "$$PROMPT" -n 200
	build/ingot serve "$$MODEL" --port "$$PORT"

test:
	@scripts/setup.sh test
	$(call configure,build,-DINGOT_TESTS=ON)
	cmake --build build
	ctest --test-dir build -j $(JOBS) --output-on-failure
	$(PYTHON_TOOLS)/pytest -q -n 2 --dist loadfile

# The tests and benchmarks that need an NVIDIA GPU.
gpu:
	@scripts/setup.sh test
	$(call configure,build,-DINGOT_TESTS=ON -DINGOT_CUDA=ON)
	cmake --build build
	scripts/gpu.sh

# The Arm kernels against the plain C ones, cross-compiled and run under qemu.
arm: export ARM64_ROOT = $(TOOLS)/arm64
arm:
	@scripts/setup.sh arm
	$(call configure,build/arm64,--toolchain cmake/arm64.cmake -DINGOT_TESTS=ON -DINGOT_CUDA=OFF -DINGOT_VULKAN=OFF -DINGOT_MPI=OFF)
	cmake --build build/arm64 --target ingot test_cpu_kernels
	ctest --test-dir build/arm64 --verbose -R test_cpu_kernels
	clang-tidy -p build/arm64 --quiet src/backend/cpu/kernels_dotprod.c src/backend/cpu/kernels_i8mm.c

# Compiles every C file for Apple Silicon, and translates the Vulkan shaders to Metal, with the other builds' flags.
macos: arm
	@scripts/setup.sh macos
	$(call configure,build,-DINGOT_TESTS=ON)
	cmake --build build --target program
	$(TOOLS)/macos-venv/bin/python scripts/check_macos.py $(TOOLS)/macos-headers build/arm64 build

# The unit tests and short fuzz runs under ASan and UBSan, then the server's soak test under ThreadSanitizer.
sanitize:
	@scripts/setup.sh test
	$(call configure,build/asan,-DINGOT_TESTS=ON -DINGOT_CUDA=OFF -DINGOT_VULKAN=OFF -DINGOT_SANITIZE=address$(COMMA)undefined)
	cmake --build build/asan --target unit_tests
	ctest --test-dir build/asan -j $(JOBS) --output-on-failure
	$(call configure,build/tsan,-DINGOT_CUDA=OFF -DINGOT_VULKAN=OFF -DINGOT_SANITIZE=thread)
	cmake --build build/tsan --target ingot
	INGOT_BUILD=build/tsan $(PYTHON_TOOLS)/pytest -q tests/e2e/test_serve_soak.py
COMMA := ,

# Each parser under libFuzzer, for FUZZ_SECONDS.
fuzz:
	@scripts/setup.sh fuzz
	scripts/fuzz.sh $(FUZZ_SECONDS)

lint:
	@scripts/setup.sh lint
	$(call configure,build,-DINGOT_TESTS=ON)
	cmake --build build --target shaders
	@echo clang-format; clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON_TOOLS)/ruff check .
	$(PYTHON_TOOLS)/ruff format --check .
	$(PYTHON_TOOLS)/mypy bench python scripts
	$(PYTHON_TOOLS)/python scripts/check_layers.py
	grep -o '"file": ".*\.c"' build/compile_commands.json | cut -d ' ' -f 2- | sort -u | \
	    xargs -P $(JOBS) -n 4 clang-tidy -p build --quiet
	clang-tidy --quiet examples/chat.c tests/fuzz/main_libfuzzer.c -- -D_GNU_SOURCE -Iinclude -Isrc

format:
	@scripts/setup.sh lint
	@clang-format -i $(C_FILES)
	$(PYTHON_TOOLS)/ruff format .

install: all
	scripts/install.sh add build

uninstall:
	scripts/install.sh remove

# Leaves a wheel, a .tar.gz and, where there is dpkg, a .deb in build/. They are for any GPU, so their build is apart.
package:
	@scripts/setup.sh package
	$(WITH_SDK) CMAKE_ARGS="-DINGOT_CUDA_ALL=ON $(CMAKE_FLAGS)" scripts/wheel.sh build/package build
	scripts/package.sh build/package build

clean:
	rm -rf build
