# The lessons on conda-forge's CPU build of torch. From this folder:
#   conda env create -f environment.yml && conda activate sparsegrad-lab && sparsegrad-lab
name: sparsegrad-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch-cpu>=2.6
  - torchvision>=0.21
  - numpy>=1.26
  - matplotlib-base>=3.8
  - ipywidgets>=7.7
  - anywidget>=0.9.21
  - jupyterlab>=4.0
  - tqdm>=4.66
  - numba>=0.61
  - filelock>=3.12
  - nbformat>=5.9
  - psutil>=5.9
  - pip
  - pip:
      - .
