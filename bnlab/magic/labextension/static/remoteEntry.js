// A prebuilt JupyterLab extension, written out so that it needs no bundler. It edits a %%cuda cell as C++.
// JupyterLab asks only for a module federation container: `init` is given the shared packages.
(() => {
  const PYTHON = /^text\/x-i?python$/, CPP = "text/x-c++src";
  const followed = new WeakSet();
  let shared;

  function follow(model) {
    let python;  // the type that the notebook gave the cell
    const update = () => {
      if (PYTHON.test(model.mimeType)) python = model.mimeType;
      else if (!python || model.mimeType !== CPP) return;
      model.mimeType = /^\s*%%cuda(\s|$)/.test(model.sharedModel.getSource()) ? CPP : python;
    };
    followed.add(model);
    model.sharedModel.changed.connect(update);
    model.mimeTypeChanged.connect(update);
    update();
  }

  async function get() {
    const { IEditorExtensionRegistry } = (await Object.values(shared["@jupyterlab/codemirror"])[0].get())();
    const factory = ({ model, inline }) => {
      if (inline && !followed.has(model)) follow(model);
      return null;
    };
    const plugin = {
      id: "bnlab:cuda",
      description: "Highlights %%cuda cells.",
      autoStart: true,
      requires: [IEditorExtensionRegistry],
      activate: (app, registry) => registry.addExtension({ name: "bnlab:cuda", factory }),
    };
    return () => ({ __esModule: true, default: plugin });
  }

  (window._JUPYTERLAB ??= {}).bnlab = { init: (scope) => void (shared = scope), get };
})();
