name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

concurrency:
  group: nightly

permissions: {}

env:
  # A case passes only if its interval rules out a slowdown of this size. Raise it if the machine is noisy.
  THRESHOLD: 15%

defaults:
  run:
    shell: bash

jobs:
  race:
    # Hosted runners differ from night to night. A machine of your own gives narrower intervals and a longer history.
    runs-on: ${{ vars.TORCHDERBY_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 180
    # It installs and runs many packages, so it gets no token that can write.
    permissions:
      contents: read
    outputs:
      run: ${{ steps.run.outcome }}
      site: ${{ steps.site.outcome }}
      # An artefact cannot be replaced, so each attempt of this job has its own.
      attempt: ${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Fetch the stored runs
        run: |
          git worktree prune
          git worktree add --detach history
          if [ -n "$(git ls-remote --heads origin results)" ]; then
            git -C history fetch --depth=1 origin results
            git -C history switch --detach FETCH_HEAD
          else
            git -C history switch --orphan "results-$GITHUB_RUN_ID"
          fi

      - name: Race
        id: race
        run: ./nox -s bench -- --suite all --budget 600 --results tonight

      # Anyone who can read the repository can read the branch and the artefacts, so they get only the public form.
      - name: Export the new run
        if: ${{ !cancelled() && steps.race.outcome != 'skipped' }}
        run: |
          .nox/env/bin/torchderby export new --results tonight
          cp -r new/. history/

      - name: Hand it on
        id: run
        if: ${{ !cancelled() && steps.race.outcome != 'skipped' }}
        uses: actions/upload-artifact@v4
        with:
          name: run-${{ github.run_attempt }}
          path: new
          if-no-files-found: error

      - name: Write the site
        run: .nox/env/bin/torchderby publish --results history --expected expected.toml --threshold "$THRESHOLD"

      - name: Pack the site
        id: site
        uses: actions/upload-pages-artifact@v4
        with:
          name: pages-${{ github.run_attempt }}
          path: reports

      - name: Gate
        env:
          # Times from hosted runners cannot be compared.
          FLAG: ${{ !vars.TORCHDERBY_RUNNER && '--statuses-only' || '' }}
        run: |
          old=previous
          if [ "$(grep -ls '"finished": true' history/*/run.json | wc -l)" -lt 2 ]; then
            old=latest FLAG=--statuses-only
          fi
          .nox/env/bin/torchderby compare "$old" latest ${FLAG:+"$FLAG"} --results history \
            --expected expected.toml --threshold "$THRESHOLD" --markdown | tee -a "$GITHUB_STEP_SUMMARY"

  keep:
    needs: race
    if: ${{ !cancelled() && needs.race.outputs.run == 'success' }}
    runs-on: ubuntu-24.04
    # It runs nothing but git.
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: run-${{ needs.race.outputs.attempt }}
          path: ${{ runner.temp }}/new

      - name: Add it to the branch
        run: |
          if git fetch --depth=1 origin results; then
            git switch --detach FETCH_HEAD
          else
            git switch --orphan results
          fi
          cp -r --no-clobber "$RUNNER_TEMP"/new/[0-9]*Z-* .
          git add --all
          git diff --cached --quiet && exit
          git -c user.name=torchderby -c user.email= commit --message "Add the run of $(date -u +%F)"
          git push origin HEAD:refs/heads/results

  publish:
    needs: race
    # A regression is what the site is there to show.
    if: ${{ !cancelled() && needs.race.outputs.site == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
        with:
          artifact_name: pages-${{ needs.race.outputs.attempt }}
