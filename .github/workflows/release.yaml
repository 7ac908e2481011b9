# Publishes a release when a version's tag is pushed.
#
# Give the repository these variables:
#   REGISTRY_HOST, REGISTRY_PATH          The two parts of REGISTRY, as in registry.example.com and team.
# And these secrets:
#   REGISTRY_USERNAME, REGISTRY_PASSWORD  A login that may push there.
#   COSIGN_PRIVATE_KEY, COSIGN_PASSWORD   The text of cosign.key from `cosign generate-key-pair`, and its password.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      # The cluster tests make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
  release:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY_HOST }}
          username: ${{ secrets.REGISTRY_USERNAME }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: scripts/release "$REGISTRY"
        env:
          REGISTRY: ${{ vars.REGISTRY_HOST }}/${{ vars.REGISTRY_PATH }}
          RELEASE_TAG: ${{ github.ref_name }}
          SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}
          DOWNLOAD_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
          COSIGN_KEY: env://COSIGN_PRIVATE_KEY
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
      - run: gh release create "$GITHUB_REF_NAME" target/dist/*/* --verify-tag --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
