# Gates every pull request against its base, with no GPU. Copy it to .github/workflows/.
name: kvgate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { path: candidate }
      - uses: actions/checkout@v4
        with: { path: base, ref: "${{ github.event.pull_request.base.sha }}" }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      # Your own dependencies, with kvgate among them by its git URL.
      - run: pip install --requirement candidate/requirements-dev.txt
      # my_kernels/gate.py defines the Backend. Each side imports it from its own checkout.
      - run: >
          kvgate compare my_kernels.gate:Mine my_kernels.gate:Mine
          --base-source base --candidate-source candidate --out results
      - run: kvgate compile my_kernels.gate:Mine --source candidate --arch sm90,gfx942 --out results/compile
      - if: always()
        run: cat results/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: kvgate, path: results }
