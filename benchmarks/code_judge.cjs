// Asks TypeScript's compiler API about the project in the current folder. code_judges.py runs it.
//
//   node code_judge.cjs TYPESCRIPT symbols     prints every symbol
//   node code_judge.cjs TYPESCRIPT uses        reads symbols, and prints the lines that use each one
const fs = require("node:fs");
const path = require("node:path");
const ts = require(process.argv[2]);

const root = process.cwd();
const config = ts.parseJsonConfigFileContent(JSON.parse(fs.readFileSync("tsconfig.json")), ts.sys, root);
const service = ts.createLanguageService({
  ...ts.sys,
  useCaseSensitiveFileNames: () => true,
  getCompilationSettings: () => config.options,
  getDefaultLibFileName: ts.getDefaultLibFilePath,
  getScriptFileNames: () => config.fileNames,
  getScriptSnapshot: (file) => ts.ScriptSnapshot.fromString(ts.sys.readFile(file) ?? ""),
  getScriptVersion: () => "1",
});
const program = service.getProgram();

const KINDS = {
  [ts.SyntaxKind.ClassDeclaration]: "class",
  [ts.SyntaxKind.EnumDeclaration]: "enum",
  [ts.SyntaxKind.EnumMember]: "enum member",
  [ts.SyntaxKind.FunctionDeclaration]: "function",
  [ts.SyntaxKind.GetAccessor]: "accessor",
  [ts.SyntaxKind.InterfaceDeclaration]: "interface",
  [ts.SyntaxKind.MethodDeclaration]: "method",
  [ts.SyntaxKind.MethodSignature]: "method signature",
  [ts.SyntaxKind.Parameter]: "parameter property",
  [ts.SyntaxKind.PropertyDeclaration]: "field",
  [ts.SyntaxKind.PropertySignature]: "property signature",
  [ts.SyntaxKind.SetAccessor]: "accessor",
  [ts.SyntaxKind.TypeAliasDeclaration]: "type",
  [ts.SyntaxKind.VariableDeclaration]: "variable",
};

function members(node) {
  if (ts.isTypeAliasDeclaration(node)) return members(node.type);
  if (ts.isIntersectionTypeNode(node)) return node.types.flatMap(members);
  if (ts.isMappedTypeNode(node)) return [];
  return (node.members ?? []).flatMap((member) =>
    ts.isConstructorDeclaration(member)
      ? member.parameters.filter((parameter) => ts.isParameterPropertyDeclaration(parameter, member))
      : [member],
  );
}

function* definitions(nodes, prefix = "") {
  for (const node of nodes) {
    if (ts.isVariableStatement(node)) yield* definitions(node.declarationList.declarations);
    if (!(node.kind in KINDS) || !node.name || !ts.isMemberName(node.name)) continue;
    yield [prefix + node.name.text, node];
    yield* definitions(members(node), `${prefix}${node.name.text}.`);
  }
}

function symbols(file) {
  const source = program.getSourceFile(file);
  return [...definitions(source.statements)].map(([name, node]) => {
    const { line, character } = source.getLineAndCharacterOfPosition(node.name.getStart(source));
    return [path.relative(root, file), name, KINDS[node.kind], line + 1, character];
  });
}

function uses([file, places]) {
  const source = program.getSourceFile(path.join(root, file));
  return places
    .map(([line, column]) => source.getPositionOfLineAndCharacter(line - 1, column))
    .flatMap((position) => service.getReferencesAtPosition(source.fileName, position) ?? [])
    .filter(({ fileName }) => config.fileNames.includes(fileName))
    .map(({ fileName, textSpan }) => [
      path.relative(root, fileName),
      program.getSourceFile(fileName).getLineAndCharacterOfPosition(textSpan.start).line + 1,
    ]);
}

const answer =
  process.argv[3] === "symbols" ? config.fileNames.flatMap(symbols) : JSON.parse(fs.readFileSync(0)).map(uses);
console.log(JSON.stringify(answer));
