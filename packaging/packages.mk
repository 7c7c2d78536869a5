# The Debian packages and the tarball. docs/installing.md describes both.

.PHONY: deb dist

deb:
	@packages/install --or-continue build deb
	@JOBS=$(JOBS) packaging/make-deb "$(BUILD)/packages"

dist:
	@packages/install --or-continue build dist
	$(call compile,$(BUILD))
	@packaging/make-dist "$(BUILD)" "$(BUILD)/packages"
