# Packages go to dist/. The .deb and the image are for one Debian release, and for this
# machine's architecture:
#   make deb SUITE=bookworm

SUITE ?= trixie
IMAGE ?= localhost/memqos
PACKAGES := build/packages

.PHONY: wheel deb image manifests

# The wheel is built from the sdist, which proves that the sdist is whole.
wheel: setup
	rm -rf $(PACKAGES)/python
	$(BIN)/python -m build --no-isolation --outdir $(PACKAGES)/python
	mkdir -p dist && cp $(PACKAGES)/python/* dist

$(PACKAGES)/$(SUITE): deploy/debian/runtime | setup
	rm -rf $@
	deploy/debian/runtime $(SUITE) $@

deb: wheel $(PACKAGES)/$(SUITE)
	rm -rf $(PACKAGES)/deb
	deploy/debian/build $(PACKAGES)/$(SUITE) $(PACKAGES)/python/*.whl $(PACKAGES)/deb
	cp $(PACKAGES)/deb/* dist

image: deb
	deploy/image/build $(PACKAGES)/$(SUITE) $(PACKAGES)/deb/*.deb $(IMAGE) dist

manifests: setup
	$(BIN)/python deploy/kubernetes/generate.py
