name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

env:
  TAG: ${{ github.ref_name }}
  # Start-up names this page to a machine that lacks its GPU's wheel.
  DIST_URL: ${{ github.server_url }}/${{ github.repository }}/releases/expanded_assets/${{ github.ref_name }}

jobs:
  wheels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y qemu-user mesa-vulkan-drivers
      - run: make dist BACKEND=vulkan TOOLCHAIN=conda
      - name: Check that the tag names this version
        run: ls dist/strata_server-"${TAG#v}"-*.whl
      - run: make test-dist
        env:
          STRATA_TEST_NO_SKIP: "1"
      - run: .ci/run
      - run: gh release create "$TAG" --verify-tag --notes "See CHANGELOG.md." dist/*.whl
        env:
          GH_TOKEN: ${{ github.token }}

  # It compiles for far longer, and no runner has a GPU to test it on, so a release does not wait.
  cuda:
    needs: wheels
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: make dist BACKEND=cuda TOOLCHAIN=conda
      - run: gh release upload "$TAG" dist/strata_backend_cuda-*.whl
        env:
          GH_TOKEN: ${{ github.token }}
