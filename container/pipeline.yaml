AWSTemplateFormatVersion: "2010-09-09"
Description: bertsmith's image repository, job bucket, roles and build project.

Parameters:
  RepositoryName:
    Type: String
    Default: bertsmith
  SourceLocation:
    Type: String
    Default: ""
    Description: The https URL of your clone on GitHub. Without it there is no build project, and you run `make push`.
  TorchBuild:
    Type: String
    Default: cu126
    AllowedValues: [cpu, cu126, cu130]
  Models:
    Type: String
    Default: sentence-transformers/all-MiniLM-L6-v2
    Description: Hub names to bake into the image, separated by spaces.
  BaseImage:
    Type: String
    Default: public.ecr.aws/docker/library/python:3.11.13-slim-bookworm
    Description: Docker Hub limits how often CodeBuild's shared addresses may pull.

Conditions:
  Builds: !Not [!Equals [!Ref SourceLocation, ""]]

Resources:
  Repository:
    Type: AWS::ECR::Repository
    DeletionPolicy: RetainExceptOnCreate # endpoints pull their image again whenever they scale
    UpdateReplacePolicy: Retain
    Properties:
      RepositoryName: !Ref RepositoryName
      ImageScanningConfiguration:
        ScanOnPush: true

  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            AbortIncompleteMultipartUpload:
              DaysAfterInitiation: 7

  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      Description: What training jobs, endpoints and batch transforms run as.
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: sagemaker.amazonaws.com
            Action: sts:AssumeRole
      Policies:
        - PolicyName: run
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket, s3:GetBucketLocation]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow # spent checkpoints are deleted
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: !Sub ${Bucket.Arn}/*
              - Effect: Allow
                Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
                Resource: !GetAtt Repository.Arn
              - Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*
              - Effect: Allow # these two cannot be narrowed to a resource
                Action: [ecr:GetAuthorizationToken, cloudwatch:PutMetricData]
                Resource: "*"

  SubmitPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: All that `bertsmith submit` needs. Attach it to whoever is not an administrator.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [sagemaker:CreateTrainingJob, sagemaker:DescribeTrainingJob, sagemaker:StopTrainingJob]
            Resource: !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:training-job/bertsmith-*
          - Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt ExecutionRole.Arn
            Condition:
              StringEquals:
                iam:PassedToService: sagemaker.amazonaws.com
          - Effect: Allow # without it, S3 calls a missing model a denied one
            Action: s3:ListBucket
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*
          - Effect: Allow
            Action: [logs:DescribeLogStreams, logs:GetLogEvents]
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/TrainingJobs:*
          - Effect: Allow
            Action: cloudformation:DescribeStacks
            Resource: !Ref AWS::StackId
          - Effect: Allow # to choose the image that suits the instance type
            Action: ecr:DescribeImages
            Resource: !GetAtt Repository.Arn

  BuildLog:
    Type: AWS::Logs::LogGroup
    Condition: Builds
    Properties:
      RetentionInDays: 90

  BuildRole:
    Type: AWS::IAM::Role
    Condition: Builds
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: codebuild.amazonaws.com
            Action: sts:AssumeRole
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId
      Policies:
        - PolicyName: build
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt BuildLog.Arn
              - Effect: Allow # the last image is pulled for its layers
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:GetDownloadUrlForLayer
                  - ecr:InitiateLayerUpload
                  - ecr:UploadLayerPart
                  - ecr:CompleteLayerUpload
                  - ecr:PutImage
                Resource: !GetAtt Repository.Arn
              - Effect: Allow
                Action: ecr:GetAuthorizationToken
                Resource: "*"

  Project:
    Type: AWS::CodeBuild::Project
    Condition: Builds
    Properties:
      Name: !Ref AWS::StackName
      ServiceRole: !GetAtt BuildRole.Arn
      TimeoutInMinutes: 60
      Source:
        Type: GITHUB
        Location: !Ref SourceLocation
        GitCloneDepth: 1
      Artifacts:
        Type: NO_ARTIFACTS
      Cache:
        Type: LOCAL
        Modes: [LOCAL_DOCKER_LAYER_CACHE]
      LogsConfig:
        CloudWatchLogs:
          Status: ENABLED
          GroupName: !Ref BuildLog
      Environment:
        Type: LINUX_CONTAINER
        Image: aws/codebuild/standard:7.0
        ComputeType: BUILD_GENERAL1_MEDIUM # a CUDA image is on the disk several times over
        PrivilegedMode: true # for Docker
        EnvironmentVariables:
          - {Name: REPOSITORY_URI, Value: !GetAtt Repository.RepositoryUri}
          - {Name: TORCH_BUILD, Value: !Ref TorchBuild}
          - {Name: MODELS, Value: !Ref Models}
          - {Name: BASE, Value: !Ref BaseImage}

Outputs:
  RepositoryUri:
    Value: !GetAtt Repository.RepositoryUri
  Image:
    Value: !Sub ${Repository.RepositoryUri}:latest
  Role:
    Value: !GetAtt ExecutionRole.Arn
  Bucket:
    Value: !Ref Bucket
  SubmitPolicy:
    Value: !Ref SubmitPolicy
