name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

concurrency:
  group: nightly

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  race:
    # Hosted runners differ from night to night. A machine of your own gives narrower intervals and a longer history.
    runs-on: ${{ vars.TORCHDERBY_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 180
    permissions:
      contents: write
    outputs:
      site: ${{ steps.site.outcome }}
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
        run: ./nox -s bench -- --suite all --budget 600 --results history

      - name: Keep the results
        if: ${{ !cancelled() && steps.race.outcome != 'skipped' }}
        working-directory: history
        run: |
          git add --all
          if ! git diff --cached --quiet; then
            git -c user.name=torchderby -c user.email= commit --message "Add the run of $(date -u +%F)"
            git push origin HEAD:refs/heads/results
          fi

      - name: Pack the site
        id: site
        uses: actions/upload-pages-artifact@v4
        with:
          path: reports

      - name: Gate
        run: |
          if [ "$(grep -ls '"finished": true' history/*/run.json | wc -l)" -lt 2 ]; then
            echo "This is the first run, so there is nothing to compare it with." >> "$GITHUB_STEP_SUMMARY"
          else
            .nox/env/bin/torchderby compare previous latest --results history --expected expected.toml --markdown |
              tee -a "$GITHUB_STEP_SUMMARY"
          fi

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
